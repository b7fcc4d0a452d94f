"""1x1 convolution by Strassen's seven-product recursion."""
