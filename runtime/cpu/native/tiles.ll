; Setting up AMX's tile registers, which each thread must do before it uses them. All eight are 16 rows of 64 bytes.

; The palette and a reserved part; then for 16 tiles the bytes in a row; then their rows.
@kf.tile_shapes = internal constant { i8, [15 x i8], [8 x i16], [8 x i16], [8 x i8], [8 x i8] } {
  i8 1, [15 x i8] zeroinitializer,
  [8 x i16] [i16 64, i16 64, i16 64, i16 64, i16 64, i16 64, i16 64, i16 64], [8 x i16] zeroinitializer,
  [8 x i8] [i8 16, i8 16, i8 16, i8 16, i8 16, i8 16, i8 16, i8 16], [8 x i8] zeroinitializer
}, align 64
@kf.may_use_tiles = internal global i32 0

declare i64 @syscall(i64, ...)

define internal i32 @kf.configure_tiles() nounwind {
entry:
  %asked = load atomic i32, ptr @kf.may_use_tiles acquire, align 4
  %is.first = icmp eq i32 %asked, 0
  br i1 %is.first, label %ask, label %configure

ask:
  ; Linux makes a process ask: arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA).
  call i64 (i64, ...) @syscall(i64 158, i64 4131, i64 18)
  store atomic i32 1, ptr @kf.may_use_tiles release, align 4
  br label %configure

configure:
  call void @llvm.x86.ldtilecfg(ptr @kf.tile_shapes)
  ret i32 0
}
