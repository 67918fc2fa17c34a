define internal void @spin_pause() alwaysinline nounwind {
  call void @llvm.x86.sse2.pause()
  ret void
}

define internal void @evict_line(ptr %address) alwaysinline nounwind {
  call void @llvm.x86.sse2.clflush(ptr %address)
  ret void
}

define internal void @await_evictions() alwaysinline nounwind {
  call void @llvm.x86.sse2.mfence()
  ret void
}
