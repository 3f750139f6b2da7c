"""The GPU's kernels. A row's result must not depend on the other rows of its pass, so:

- Every sum has one order, which the shapes of the weights decide. Nothing is atomic or autotuned.
- The compiler may not fuse a multiplication with an addition, as it would in some kernels only.
- Keys are walked by their position in the row's own text, wherever they lie in the cache.
"""
