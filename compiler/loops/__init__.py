"""The loop program, which is the IR between a schedule and LLVM, and the passes that back ends share."""
