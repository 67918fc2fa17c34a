; A `parallel_for` whose workers are PyTorch's OpenMP threads. It is pasted after cpu/native/pool.ll, whose
; shares and work stealing it uses. runtime/pytorch/threads.py defines the two functions' addresses.

define void @kf_openmp_parallel_for(ptr %context, ptr %task, ptr %closure, i64 %count) nounwind {
entry:
  %asked.at = getelementptr %struct.context, ptr %context, i32 0, i32 2
  %asked = load i64, ptr %asked.at
  %threads = call i64 @llvm.smin.i64(i64 %asked, i64 %count)
  %several = icmp sgt i64 %threads, 1
  br i1 %several, label %acquire, label %alone

acquire:
  %was.busy = atomicrmw xchg ptr @busy, i32 1 acquire
  %acquired = icmp eq i32 %was.busy, 0
  br i1 %acquired, label %open, label %alone

alone:
  %empty = icmp slt i64 %count, 1
  br i1 %empty, label %done, label %whole

whole:
  call void %task(ptr %closure, i64 0, i64 %count, i64 0)
  br label %done

open:
  call void @deal_shares(i64 %threads, i64 %count)
  store i64 %threads, ptr getelementptr (%loop, ptr @loop, i32 0, i32 1)
  store ptr %task, ptr getelementptr (%loop, ptr @loop, i32 0, i32 2)
  store ptr %closure, ptr getelementptr (%loop, ptr @loop, i32 0, i32 3)
  ; 0 asks for PyTorch's own number of threads. For a smaller team, libgomp would end the others.
  %parallel = load ptr, ptr @GOMP_parallel.at
  call void %parallel(ptr @join, ptr null, i32 0, i32 0)
  store atomic i32 0, ptr @busy release, align 4
  br label %done

done:
  ret void
}

define internal void @join(ptr %unused) nounwind {
  %thread.number = load ptr, ptr @omp_get_thread_num.at
  %number = call i32 %thread.number()
  %thread = zext i32 %number to i64
  call void @work(i64 %thread)
  ret void
}
