"""Sizes past which a model's file is refused at once. All lie well above real use."""

#: Protocol Buffers cannot hold more. Larger models keep their weights in external files.
FILE_BYTES = 2**31 - 1
#: Each call of a function counts with all the nodes of its body.
NODES = 500_000
#: Of subgraphs and function calls together.
NESTING = 24
#: A constant that the importer must work out itself, because a shape or an index depends on it.
FOLDED_BYTES = 2**31
#: A list of numbers that an operator takes, such as a shape; and the pieces of a split.
LIST_LENGTH = 2**16
#: Of a Loop or a Scan whose body is copied for each step.
UNROLLED_STEPS = 1024
#: A Loop or a Scan of more steps than this becomes a recurrence, if it can.
PREFERRED_STEPS = 8
#: A Fourier transform is a product with a square matrix.
FOURIER_LENGTH = 4096
OLDEST_OPSET = 7
