; `pause` is a hint that cores without the extension run as an empty fence.
define internal void @spin_pause() noinline nounwind "target-features"="+64bit,+m,+a,+f,+d,+c,+zihintpause" {
  call void @llvm.riscv.pause()
  ret void
}
