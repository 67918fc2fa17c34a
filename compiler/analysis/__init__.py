"""Facts about a workload or a schedule that lowering, code generation and the search all need."""
