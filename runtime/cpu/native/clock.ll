; A steady clock. @steady_clock, its number on this operating system, is defined by runtime/cpu/support.py.

; Both fields of a timespec are as wide as a pointer, on 32-bit systems too.
%timespec = type { ptr, ptr }

declare i32 @clock_gettime(i32, ptr)

; Nanoseconds since some fixed moment.
define internal i64 @now() nounwind {
  %time = alloca %timespec
  %clock = load i32, ptr @steady_clock
  call i32 @clock_gettime(i32 %clock, ptr %time)
  %fraction.at = getelementptr %timespec, ptr %time, i32 0, i32 1
  %seconds.word = load ptr, ptr %time
  %fraction.word = load ptr, ptr %fraction.at
  %seconds = ptrtoint ptr %seconds.word to i64
  %fraction = ptrtoint ptr %fraction.word to i64
  %whole = mul i64 %seconds, 1000000000
  %nanoseconds = add i64 %whole, %fraction
  ret i64 %nanoseconds
}
