"""Tools for jaxprs. This package imports nothing else of ours."""
