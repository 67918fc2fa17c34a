"""From the loop program to LLVM IR, as text that is already unrolled and vectorised."""
