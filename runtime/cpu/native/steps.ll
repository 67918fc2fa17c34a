; The loop that runs a model's steps. It is compiled into each model, along with its tables and clock.ll.
; With tables, unlike one long function of calls, LLVM's time stays in proportion to the number of steps.

%steps.context = type { ptr, ptr, i64, ptr }   ; parallel_for, workspace, threads, pool

; A place in memory. The bases are the model's inputs, its outputs, its weights and then its pools.
%steps.address = type { i64, i64 }             ; base, offset

%steps.step = type {
  ptr,           ; 0 the kernel
  i32,           ; 1 the number of its arguments
  i32,           ; 2 if not 0, the fault to return when its last argument, an assertion, is false
  i32            ; 3 where its sizes and pitches start, among those of all the steps
}

%steps.model = type {
  ptr,           ; 0 steps
  ptr,           ; 1 addresses: for each step in turn, its workspace and then its arguments
  i64,           ; 2 the number of steps
  i64,           ; 3 the threads that the workspaces have room for
  i32            ; 4 the most arguments of any step
}

define internal i32 @run_steps(ptr %model.at, ptr %bases, ptr %shapes, ptr %callers.context, ptr %timestamps) nounwind {
entry:
  %context = alloca %steps.context
  %model = load %steps.model, ptr %model.at
  %steps = extractvalue %steps.model %model, 0
  %addresses = extractvalue %steps.model %model, 1
  %count = extractvalue %steps.model %model, 2
  %most.threads = extractvalue %steps.model %model, 3
  %most.arguments = extractvalue %steps.model %model, 4
  %arguments = alloca ptr, i32 %most.arguments
  %given = load %steps.context, ptr %callers.context
  %asked = extractvalue %steps.context %given, 2
  %threads = call i64 @llvm.smin.i64(i64 %asked, i64 %most.threads)
  %capped = insertvalue %steps.context %given, i64 %threads, 2
  store %steps.context %capped, ptr %context
  %workspace.at = getelementptr %steps.context, ptr %context, i32 0, i32 1
  %timed = icmp ne ptr %timestamps, null
  call void @tell_pool(ptr %context, i64 -1)
  br label %next

next:
  %number = phi i64 [ 0, %entry ], [ %following, %returned ], [ %following, %check ]
  %start = phi ptr [ %addresses, %entry ], [ %end, %returned ], [ %end, %check ]
  br i1 %timed, label %stamp, label %look

stamp:
  %now = call i64 @now()
  %timestamp.at = getelementptr i64, ptr %timestamps, i64 %number
  store i64 %now, ptr %timestamp.at
  br label %look

look:
  %more = icmp slt i64 %number, %count
  br i1 %more, label %begin, label %finished

begin:
  %step.at = getelementptr %steps.step, ptr %steps, i64 %number
  %step = load %steps.step, ptr %step.at
  %kernel = extractvalue %steps.step %step, 0
  %argument.count = extractvalue %steps.step %step, 1
  %fault = extractvalue %steps.step %step, 2
  %workspace = call ptr @resolve_address(ptr %bases, ptr %start)
  store ptr %workspace, ptr %workspace.at
  br label %gather

gather:
  %position = phi i32 [ 0, %begin ], [ %gathered, %gather ]
  %gathered = add i32 %position, 1
  %address = getelementptr %steps.address, ptr %start, i32 %gathered
  %argument = call ptr @resolve_address(ptr %bases, ptr %address)
  %argument.at = getelementptr ptr, ptr %arguments, i32 %position
  store ptr %argument, ptr %argument.at
  %more.arguments = icmp slt i32 %gathered, %argument.count
  br i1 %more.arguments, label %gather, label %call

call:
  %first.shape = extractvalue %steps.step %step, 3
  %own.shapes = getelementptr i64, ptr %shapes, i32 %first.shape
  %stopped = call i32 %kernel(ptr %arguments, ptr %own.shapes, ptr %context)
  %ran = icmp eq i32 %stopped, 0                   ; only a simulated GPU's step can stop with a fault
  br i1 %ran, label %returned, label %failed

returned:
  %following = add i64 %number, 1
  %end = getelementptr %steps.address, ptr %address, i32 1
  %asserts = icmp ne i32 %fault, 0
  br i1 %asserts, label %check, label %next

check:
  %truth = load i8, ptr %argument
  %holds = icmp ne i8 %truth, 0
  br i1 %holds, label %next, label %failed

failed:
  %cause = phi i32 [ %stopped, %call ], [ %fault, %check ]
  call void @tell_pool(ptr %context, i64 -2)
  ret i32 %cause

finished:
  call void @tell_pool(ptr %context, i64 -2)
  ret i32 0
}

; That the model starts (-1) or ends (-2). In between, the pool's threads stay awake.
define internal void @tell_pool(ptr %context.at, i64 %event) nounwind {
entry:
  %context = load %steps.context, ptr %context.at
  %threads = extractvalue %steps.context %context, 2
  %several = icmp sgt i64 %threads, 1
  br i1 %several, label %tell, label %done

tell:
  %parallel_for = extractvalue %steps.context %context, 0
  call void %parallel_for(ptr %context.at, ptr null, ptr null, i64 %event)
  br label %done

done:
  ret void
}

define internal ptr @resolve_address(ptr %bases, ptr %address.at) alwaysinline nounwind {
  %address = load %steps.address, ptr %address.at
  %number = extractvalue %steps.address %address, 0
  %offset = extractvalue %steps.address %address, 1
  %base.at = getelementptr ptr, ptr %bases, i64 %number
  %base = load ptr, ptr %base.at
  %place = getelementptr i8, ptr %base, i64 %offset
  ret ptr %place
}
