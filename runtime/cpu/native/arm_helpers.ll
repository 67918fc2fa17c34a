; What LLVM calls on 32-bit Arm for division and for conversions of 64-bit integers. A C compiler would take
; these from libgcc. The Arm run-time ABI fixes their names, and passes even floats in integer registers.

; Nothing calls them until instruction selection, so they must be marked as used.
@llvm.compiler.used = appending global [14 x ptr] [
  ptr @__aeabi_uidiv, ptr @__aeabi_idiv, ptr @__aeabi_uidivmod, ptr @__aeabi_idivmod,
  ptr @__aeabi_uldivmod, ptr @__aeabi_ldivmod,
  ptr @__aeabi_ul2d, ptr @__aeabi_l2d, ptr @__aeabi_ul2f, ptr @__aeabi_l2f,
  ptr @__aeabi_d2ulz, ptr @__aeabi_d2lz, ptr @__aeabi_f2ulz, ptr @__aeabi_f2lz
], section "llvm.metadata"

; A quotient of 32-bit integers is never so near a whole number that a double would round up to it.
define internal arm_aapcscc i32 @__aeabi_uidiv(i32 %a, i32 %b) nounwind {
  %x = uitofp i32 %a to double
  %y = uitofp i32 %b to double
  %ratio = fdiv double %x, %y
  %quotient = call i32 @llvm.fptoui.sat.i32.f64(double %ratio)
  ret i32 %quotient
}

define internal arm_aapcscc i32 @__aeabi_idiv(i32 %a, i32 %b) nounwind {
  %x = sitofp i32 %a to double
  %y = sitofp i32 %b to double
  %ratio = fdiv double %x, %y
  %quotient = call i32 @llvm.fptosi.sat.i32.f64(double %ratio)
  ret i32 %quotient
}

define internal arm_aapcscc { i32, i32 } @__aeabi_uidivmod(i32 %a, i32 %b) nounwind {
  %quotient = call arm_aapcscc i32 @__aeabi_uidiv(i32 %a, i32 %b)
  %both = call { i32, i32 } @with_remainder.32(i32 %a, i32 %b, i32 %quotient)
  ret { i32, i32 } %both
}

define internal arm_aapcscc { i32, i32 } @__aeabi_idivmod(i32 %a, i32 %b) nounwind {
  %quotient = call arm_aapcscc i32 @__aeabi_idiv(i32 %a, i32 %b)
  %both = call { i32, i32 } @with_remainder.32(i32 %a, i32 %b, i32 %quotient)
  ret { i32, i32 } %both
}

define internal { i32, i32 } @with_remainder.32(i32 %a, i32 %b, i32 %quotient) alwaysinline nounwind {
  %product = mul i32 %quotient, %b
  %remainder = sub i32 %a, %product
  %first = insertvalue { i32, i32 } poison, i32 %quotient, 0
  %both = insertvalue { i32, i32 } %first, i32 %remainder, 1
  ret { i32, i32 } %both
}

define internal arm_aapcscc { i64, i64 } @__aeabi_uldivmod(i64 %a, i64 %b) nounwind {
  %quotient = call i64 @divide.64(i64 %a, i64 %b)
  %both = call { i64, i64 } @with_remainder.64(i64 %a, i64 %b, i64 %quotient)
  ret { i64, i64 } %both
}

define internal arm_aapcscc { i64, i64 } @__aeabi_ldivmod(i64 %a, i64 %b) nounwind {
  %x = call i64 @llvm.abs.i64(i64 %a, i1 false)
  %y = call i64 @llvm.abs.i64(i64 %b, i1 false)
  %magnitude = call i64 @divide.64(i64 %x, i64 %y)
  %signs = xor i64 %a, %b
  %negative = icmp slt i64 %signs, 0
  %negated = sub i64 0, %magnitude
  %quotient = select i1 %negative, i64 %negated, i64 %magnitude
  %both = call { i64, i64 } @with_remainder.64(i64 %a, i64 %b, i64 %quotient)
  ret { i64, i64 } %both
}

define internal { i64, i64 } @with_remainder.64(i64 %a, i64 %b, i64 %quotient) alwaysinline nounwind {
  %product = mul i64 %quotient, %b
  %remainder = sub i64 %a, %product
  %first = insertvalue { i64, i64 } poison, i64 %quotient, 0
  %both = insertvalue { i64, i64 } %first, i64 %remainder, 1
  ret { i64, i64 } %both
}

; Indices nearly always fit in 32 bits. The rest take long division, a bit at a time.
define internal i64 @divide.64(i64 %a, i64 %b) nounwind {
entry:
  %either = or i64 %a, %b
  %small = icmp ult i64 %either, 4294967296
  br i1 %small, label %short, label %step

short:
  %x = trunc i64 %a to i32
  %y = trunc i64 %b to i32
  %narrow = call arm_aapcscc i32 @__aeabi_uidiv(i32 %x, i32 %y)
  %wide = zext i32 %narrow to i64
  ret i64 %wide

step:
  %bit = phi i64 [ 63, %entry ], [ %lower.bit, %step ]
  %left = phi i64 [ %a, %entry ], [ %left.next, %step ]
  %quotient = phi i64 [ 0, %entry ], [ %quotient.next, %step ]
  %top = lshr i64 %left, %bit
  %fits = icmp uge i64 %top, %b
  %multiple = shl i64 %b, %bit
  %reduced = sub i64 %left, %multiple
  %left.next = select i1 %fits, i64 %reduced, i64 %left
  %digit = zext i1 %fits to i64
  %shifted = shl i64 %quotient, 1
  %quotient.next = or i64 %shifted, %digit
  %lower.bit = sub i64 %bit, 1
  %more = icmp sge i64 %lower.bit, 0
  br i1 %more, label %step, label %done

done:
  ret i64 %quotient.next
}

; Both halves convert exactly, so the sum is the only rounding.
define internal arm_aapcscc double @__aeabi_ul2d(i64 %a) nounwind {
  %shifted = lshr i64 %a, 32
  %high.bits = trunc i64 %shifted to i32
  %low.bits = trunc i64 %a to i32
  %high = uitofp i32 %high.bits to double
  %low = uitofp i32 %low.bits to double
  %scaled = fmul double %high, 4294967296.0
  %sum = fadd double %scaled, %low
  ret double %sum
}

define internal arm_aapcscc double @__aeabi_l2d(i64 %a) nounwind {
  %magnitude = call i64 @llvm.abs.i64(i64 %a, i1 false)
  %positive = call arm_aapcscc double @__aeabi_ul2d(i64 %magnitude)
  %negated = fneg double %positive
  %negative = icmp slt i64 %a, 0
  %result = select i1 %negative, double %negated, double %positive
  ret double %result
}

; Going through a double must not round twice. So in a number of over 53 bits, the lowest 11 are first folded
; into the one above them, which is all that a float's rounding needs to know of them.
define internal arm_aapcscc float @__aeabi_ul2f(i64 %a) nounwind {
  %lowest = and i64 %a, 2047
  %carried = add i64 %lowest, 2047
  %marked = or i64 %a, %carried
  %folded = and i64 %marked, -2048
  %large = icmp uge i64 %a, 9007199254740992
  %exact = select i1 %large, i64 %folded, i64 %a
  %wide = call arm_aapcscc double @__aeabi_ul2d(i64 %exact)
  %result = fptrunc double %wide to float
  ret float %result
}

define internal arm_aapcscc float @__aeabi_l2f(i64 %a) nounwind {
  %magnitude = call i64 @llvm.abs.i64(i64 %a, i1 false)
  %positive = call arm_aapcscc float @__aeabi_ul2f(i64 %magnitude)
  %negated = fneg float %positive
  %negative = icmp slt i64 %a, 0
  %result = select i1 %negative, float %negated, float %positive
  ret float %result
}

define internal arm_aapcscc i64 @__aeabi_d2ulz(double %x) nounwind {
  %scaled = fdiv double %x, 4294967296.0
  %high.bits = call i32 @llvm.fptoui.sat.i32.f64(double %scaled)
  %high = uitofp i32 %high.bits to double
  %taken = fmul double %high, 4294967296.0
  %rest = fsub double %x, %taken
  %low.bits = call i32 @llvm.fptoui.sat.i32.f64(double %rest)
  %high.wide = zext i32 %high.bits to i64
  %low.wide = zext i32 %low.bits to i64
  %shifted = shl i64 %high.wide, 32
  %result = or i64 %shifted, %low.wide
  ret i64 %result
}

define internal arm_aapcscc i64 @__aeabi_d2lz(double %x) nounwind {
  %magnitude = call double @llvm.fabs.f64(double %x)
  %positive = call arm_aapcscc i64 @__aeabi_d2ulz(double %magnitude)
  %negated = sub i64 0, %positive
  %negative = fcmp olt double %x, 0.0
  %result = select i1 %negative, i64 %negated, i64 %positive
  ret i64 %result
}

define internal arm_aapcscc i64 @__aeabi_f2ulz(float %x) nounwind {
  %wide = fpext float %x to double
  %result = call arm_aapcscc i64 @__aeabi_d2ulz(double %wide)
  ret i64 %result
}

define internal arm_aapcscc i64 @__aeabi_f2lz(float %x) nounwind {
  %wide = fpext float %x to double
  %result = call arm_aapcscc i64 @__aeabi_d2lz(double %wide)
  ret i64 %result
}
