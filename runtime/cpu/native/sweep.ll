; For architectures where LLVM has no way to flush a line: the region to evict is a buffer larger than the
; caches, and reading it evicts everything else.

define internal void @evict_line(ptr %address) alwaysinline nounwind {
  load volatile i8, ptr %address
  ret void
}

define internal void @await_evictions() alwaysinline nounwind {
  fence seq_cst
  ret void
}
