"""Judges another device's kernels, and says where they go wrong. It needs only NumPy.

    operators   each operator's files, data, float64 formula, edge shapes and usual mistakes
    samples     an operator with its inputs; folders reads and writes them, with swapping
    tolerance   how far an honest result may be off; standards has CANN's rules
    judging     the verdict, which draws on locating, workers and mistakes
    checking    one result for a folder, whose shape and dtype fitting can find
    verifying   a kernel at every edge, with running, shrinking and keeping

A file or an argument that cannot be used raises ValueError.
"""
