; `yield` takes no time on most cores; `isb` takes about as long as x86's `pause`.
define internal void @spin_pause() alwaysinline nounwind {
  call void @llvm.arm.isb(i32 15)
  ret void
}
