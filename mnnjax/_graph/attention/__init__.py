"""Finds attention, however it is spelled: a product, scales, biases and masks, a softmax, and a product.

A match starts at the second product and walks back. Take this function, with 8 heads that share 2 of keys:

    k, v = jnp.repeat(k, 4, axis=0), jnp.repeat(v, 4, axis=0)    # [2, S, H] becomes [8, S, H]
    scores = jnp.einsum("nth,nsh->nts", q, k) / 8
    weights = jax.nn.softmax(jnp.where(jnp.tri(T, S, dtype=bool), scores, -1e9))
    y = weights @ v

1. `pattern.py` supposes that the left operand of `@` holds the weights. Their dimensions become the axes of
   the match, 0, 1 and 2, and the one that the product sums over counts the keys.
2. `walk.py` carries those axes back through each transpose, reshape and broadcast. `repeat` is a broadcast
   to [2, 4, S, H] and a reshape, so axis 0 is cut into parts of 2 and 4, and `v` lacks the second part.
3. `softmax.py` finds exp(x - max(x)) / sum(...) over the keys, and gives x.
4. `scores.py` peels off the `where` and the division, and reaches the first product. Of its operands, the
   one with the keys' axis is the key.
5. `masks.py` reads the condition as `row >= key index`, so each row stops at `row + 1`, and no mask is made.
6. `pattern.py` gives each part of an axis a letter. The op then reads `q` as "abch", `k` as "ash", `v` as
   "asd" and the stops as "c", each where it lies, so the repeats are never made either.
"""

from mnnjax._graph.attention.pattern import find_attention

__all__ = ["find_attention"]
