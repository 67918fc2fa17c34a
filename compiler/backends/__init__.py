"""What each kind of target adds to lowering and code generation."""
