"""From launches to LLVM IR, for a GPU or for the simulation of one."""
