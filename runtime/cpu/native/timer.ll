; The timing loop. An architecture's file supplies @evict_line, and clock.ll supplies @now.

; Memory to pass through @evict_line.
%region = type { ptr, i64 }   ; start, bytes

; The nanoseconds that %calls calls of a kernel take, back to back; or the first fault, negated.
define i64 @kf_time(ptr %kernel, ptr %arguments, ptr %shapes, ptr %context, i64 %calls) nounwind {
entry:
  %start = call i64 @now()
  br label %call

call:
  %made = phi i64 [ 0, %entry ], [ %made.next, %count ]
  %fault = call i32 %kernel(ptr %arguments, ptr %shapes, ptr %context)
  %has.run = icmp eq i32 %fault, 0
  br i1 %has.run, label %count, label %failed

failed:
  %code = sext i32 %fault to i64
  %negated = sub i64 0, %code
  ret i64 %negated

count:
  %made.next = add i64 %made, 1
  %more = icmp slt i64 %made.next, %calls
  br i1 %more, label %call, label %done

done:
  %stop = call i64 @now()
  %elapsed = sub i64 %stop, %start
  ret i64 %elapsed
}

; The same, but the regions, of which there is at least one, are evicted before each call, off the clock.
; All the kernel's threads evict, which reaches each one's own caches and keeps them awake.
define i64 @kf_time_flushed(
    ptr %kernel, ptr %arguments, ptr %shapes, ptr %context, i64 %calls, ptr %regions, i64 %count) nounwind {
entry:
  br label %round

round:
  %made = phi i64 [ 0, %entry ], [ %made.next, %call ]
  %total = phi i64 [ 0, %entry ], [ %total.next, %call ]
  br label %evict

evict:
  %index = phi i64 [ 0, %round ], [ %index.next, %evict ]
  %region = getelementptr %region, ptr %regions, i64 %index
  %bytes.at = getelementptr %region, ptr %region, i32 0, i32 1
  %bytes = load i64, ptr %bytes.at
  %whole.lines = lshr i64 %bytes, 6
  %lines = add i64 %whole.lines, 2   ; a region may begin and end inside a line
  call void @kf_parallel_for(ptr %context, ptr @evict_lines, ptr %region, i64 %lines)
  %index.next = add i64 %index, 1
  %more.regions = icmp slt i64 %index.next, %count
  br i1 %more.regions, label %evict, label %call

call:
  %elapsed = call i64 @kf_time(ptr %kernel, ptr %arguments, ptr %shapes, ptr %context, i64 1)
  %has.run = icmp sge i64 %elapsed, 0
  %sum = add i64 %total, %elapsed
  %total.next = select i1 %has.run, i64 %sum, i64 %elapsed
  %made.next = add i64 %made, 1
  %more.calls = icmp slt i64 %made.next, %calls
  %goes.on = and i1 %has.run, %more.calls
  br i1 %goes.on, label %round, label %done

done:
  ret i64 %total.next
}

define internal void @evict_lines(ptr %region, i64 %begin, i64 %end, i64 %thread) nounwind {
entry:
  %start = load ptr, ptr %region
  %bytes.at = getelementptr %region, ptr %region, i32 0, i32 1
  %bytes = load i64, ptr %bytes.at
  %last = sub i64 %bytes, 1
  br label %evict

evict:
  %line = phi i64 [ %begin, %entry ], [ %line.next, %evict ]
  %position = shl i64 %line, 6
  %offset = call i64 @llvm.smin.i64(i64 %position, i64 %last)
  %address = getelementptr i8, ptr %start, i64 %offset
  call void @evict_line(ptr %address)
  %line.next = add i64 %line, 1
  %more = icmp slt i64 %line.next, %end
  br i1 %more, label %evict, label %done

done:
  call void @await_evictions()
  ret void
}
