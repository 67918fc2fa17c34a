; The thread pool. Its entry point, @kf_parallel_for, is the `parallel_for` of runtime/module/manifest.py.
;
; The caller is thread 0. It partitions the loop statically into equal, contiguous shares, so a thread meets the
; same data on consecutive loops. A thread that has finished its share steals work from the others'.
;
; The caller waits only for threads that have joined the loop. One that is asleep, descheduled, or lost in a
; fork delays nobody: its share is taken by the rest. Workers spin for a moment after a loop, then sleep.
; Waking one takes the waker some microseconds, so the caller wakes only worker 1, and worker t wakes 2t and 2t + 1.
;
; A model calls it with a count of -1 as it starts, and of -2 as it ends. In between, workers spin far longer,
; so that none falls asleep during a step that has no parallel loop.
;
; An architecture's file supplies @spin_pause, and clock.ll supplies @now.

%struct.context = type { ptr, ptr, i64, ptr }   ; parallel_for, workspace, threads, pool

; What belongs to one thread. Fields that different threads poll are 128 bytes apart, a cache line or two.
%slot = type {
  i64,           ; 0 next: the first iteration of its share that nobody has claimed
  i64,           ; 1 end of its share
  [112 x i8],
  i32,           ; 3 ticket: changes when there is a loop for this thread
  i32,           ; 4 asleep
  [120 x i8],
  [128 x i8],    ; 6 room for a pthread_mutex_t
  [128 x i8]     ; 7 room for a pthread_cond_t
}

; The loop in progress.
%loop = type {
  i32,           ; 0 door: 1 while workers may join, plus 2 for each that is inside
  i64,           ; 1 threads
  ptr,           ; 2 task
  ptr            ; 3 closure
}

@slots = internal global [1024 x %slot] zeroinitializer, align 128
@loop = internal global %loop zeroinitializer, align 128
; Held by the caller whose loop is in progress. The next three globals are that caller's alone.
@busy = internal global i32 0, align 128
@started = internal global i64 0     ; workers 1 to @started exist
@process = internal global i32 0     ; the process that they exist in
@ticket = internal global i32 0

@models = internal global i32 0, align 128   ; how many are running

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_signal(ptr)
declare i32 @sched_yield()
declare i32 @getpid()

; Weak, so that a program with several kernels exported for one target has one pool.
define weak void @kf_parallel_for(ptr %context, ptr %task, ptr %closure, i64 %count) nounwind {
entry:
  %asked.at = getelementptr %struct.context, ptr %context, i32 0, i32 2
  %asked = load i64, ptr %asked.at
  %useful = call i64 @llvm.smin.i64(i64 %asked, i64 %count)
  %threads = call i64 @llvm.smin.i64(i64 %useful, i64 1024)
  %several = icmp sgt i64 %threads, 1
  br i1 %several, label %acquire, label %alone

acquire:
  ; If another caller has the pool, its cores are in use anyway.
  %was.busy = atomicrmw xchg ptr @busy, i32 1 acquire
  %acquired = icmp eq i32 %was.busy, 0
  br i1 %acquired, label %open, label %alone

alone:
  %empty = icmp slt i64 %count, 1
  br i1 %empty, label %note, label %whole

note:
  %starts = icmp eq i64 %count, -1
  %ends = icmp eq i64 %count, -2
  %up = zext i1 %starts to i32
  %change = select i1 %ends, i32 -1, i32 %up
  %has.task = icmp ne ptr %task, null
  br i1 %has.task, label %done, label %count.models

count.models:
  atomicrmw add ptr @models, i32 %change monotonic
  br label %done

whole:
  call void %task(ptr %closure, i64 0, i64 %count, i64 0)
  br label %done

open:
  call void @start_workers(i64 %threads)
  call void @deal_shares(i64 %threads, i64 %count)
  store i64 %threads, ptr getelementptr (%loop, ptr @loop, i32 0, i32 1)
  store ptr %task, ptr getelementptr (%loop, ptr @loop, i32 0, i32 2)
  store ptr %closure, ptr getelementptr (%loop, ptr @loop, i32 0, i32 3)
  store atomic i32 1, ptr @loop release, align 4
  call void @summon_workers(i64 %threads)
  call void @work(i64 0)
  call void @close_door()
  store atomic i32 0, ptr @busy release, align 4
  br label %done

done:
  ret void
}

; Start the workers that are missing. If the system refuses one, the others take its share.
define internal void @start_workers(i64 %threads) nounwind {
entry:
  %handle = alloca ptr
  br label %check

check:
  %started = load i64, ptr @started
  %thread = add i64 %started, 1
  %missing = icmp slt i64 %thread, %threads
  br i1 %missing, label %verify, label %done

verify:
  ; A fork that was noticed only later would have this worker started twice.
  %forked = call i1 @forget_workers_if_forked()
  br i1 %forked, label %check, label %start

start:
  %asleep.at = getelementptr %slot, ptr @slots, i64 %thread, i32 4
  %mutex = getelementptr %slot, ptr @slots, i64 %thread, i32 6
  %condition = getelementptr %slot, ptr @slots, i64 %thread, i32 7
  store i32 0, ptr %asleep.at
  call i32 @pthread_mutex_init(ptr %mutex, ptr null)
  call i32 @pthread_cond_init(ptr %condition, ptr null)
  %argument = inttoptr i64 %thread to ptr
  %error = call i32 @pthread_create(ptr %handle, ptr null, ptr @worker, ptr %argument)
  %running = icmp eq i32 %error, 0
  br i1 %running, label %count, label %done

count:
  store i64 %thread, ptr @started
  br label %check

done:
  ret void
}

; Thread t's share ends at count * (t + 1) / threads.
define internal void @deal_shares(i64 %threads, i64 %count) nounwind {
entry:
  br label %deal

deal:
  %thread = phi i64 [ 0, %entry ], [ %following, %deal ]
  %begin = phi i64 [ 0, %entry ], [ %end, %deal ]
  %following = add i64 %thread, 1
  %scaled = mul i64 %count, %following
  %end = udiv i64 %scaled, %threads
  %next.at = getelementptr %slot, ptr @slots, i64 %thread, i32 0
  %end.at = getelementptr %slot, ptr @slots, i64 %thread, i32 1
  store i64 %begin, ptr %next.at
  store i64 %end, ptr %end.at
  %more = icmp slt i64 %following, %threads
  br i1 %more, label %deal, label %done

done:
  ret void
}

; A ticket is a generation counter that a worker polls to learn of a new loop.
; Change each worker's ticket, the last worker's first, and wake worker 1 if it sleeps.
define internal void @summon_workers(i64 %threads) nounwind {
entry:
  %old = load i32, ptr @ticket
  %ticket = add i32 %old, 1
  store i32 %ticket, ptr @ticket
  br label %post

post:
  %above = phi i64 [ %threads, %entry ], [ %thread, %post ]
  %thread = sub i64 %above, 1
  %ticket.at = getelementptr %slot, ptr @slots, i64 %thread, i32 3
  store atomic i32 %ticket, ptr %ticket.at release, align 4
  %more = icmp sgt i64 %thread, 1
  br i1 %more, label %post, label %look

look:
  ; A sleeper that was lost in a fork may have left its mutex in any state, and workers that were awake then
  ; never look asleep. Asking about a fork costs a system call, so otherwise ask only now and then.
  %asleep = call i1 @sleeps(i64 1)
  %phase = and i32 %ticket, 15
  %due = icmp eq i32 %phase, 0
  %doubtful = or i1 %asleep, %due
  br i1 %doubtful, label %verify, label %done

verify:
  %forked = call i1 @forget_workers_if_forked()
  br i1 %forked, label %done, label %wake

wake:
  call void @wake(i64 1, i64 %threads)
  br label %done

done:
  ret void
}

; For a thread whose ticket has been changed. @doze takes the same two steps in the opposite order, so either
; that thread sees its new ticket or this one sees it asleep.
define internal i1 @sleeps(i64 %thread) alwaysinline nounwind {
  fence seq_cst
  %asleep.at = getelementptr %slot, ptr @slots, i64 %thread, i32 4
  %asleep = load atomic i32, ptr %asleep.at monotonic, align 4
  %is.asleep = icmp ne i32 %asleep, 0
  ret i1 %is.asleep
}

; Wake a thread, if the loop has use for it and it sleeps.
define internal void @wake(i64 %thread, i64 %threads) nounwind {
entry:
  %wanted = icmp slt i64 %thread, %threads
  br i1 %wanted, label %look, label %done

look:
  %asleep = call i1 @sleeps(i64 %thread)
  br i1 %asleep, label %signal, label %done

signal:
  %asleep.at = getelementptr %slot, ptr @slots, i64 %thread, i32 4
  %mutex = getelementptr %slot, ptr @slots, i64 %thread, i32 6
  %condition = getelementptr %slot, ptr @slots, i64 %thread, i32 7
  call i32 @pthread_mutex_lock(ptr %mutex)
  store atomic i32 0, ptr %asleep.at monotonic, align 4
  call i32 @pthread_mutex_unlock(ptr %mutex)
  call i32 @pthread_cond_signal(ptr %condition)
  br label %done

done:
  ret void
}

define internal i1 @forget_workers_if_forked() nounwind {
entry:
  %process = call i32 @getpid()
  %theirs = load i32, ptr @process
  %forked = icmp ne i32 %process, %theirs
  br i1 %forked, label %forget, label %done

forget:
  store i64 0, ptr @started
  store i32 %process, ptr @process
  br label %done

done:
  ret i1 %forked
}

; Run iterations until none is unclaimed: first this thread's share, then each other thread's in turn.
; A claim is a quarter of what is left of a share: few claims, and small ones at the end.
define internal void @work(i64 %thread) nounwind {
entry:
  %threads = load i64, ptr getelementptr (%loop, ptr @loop, i32 0, i32 1)
  %task = load ptr, ptr getelementptr (%loop, ptr @loop, i32 0, i32 2)
  %closure = load ptr, ptr getelementptr (%loop, ptr @loop, i32 0, i32 3)
  %wanted = icmp slt i64 %thread, %threads   ; a late worker may have joined a later, narrower loop
  br i1 %wanted, label %share, label %done

share:
  %owner = phi i64 [ %thread, %entry ], [ %next.owner, %exhausted ]
  %next.at = getelementptr %slot, ptr @slots, i64 %owner, i32 0
  %end.at = getelementptr %slot, ptr @slots, i64 %owner, i32 1
  %end = load i64, ptr %end.at
  br label %look

look:
  %begin = load atomic i64, ptr %next.at monotonic, align 8
  %left = sub i64 %end, %begin
  %any = icmp sgt i64 %left, 0
  br i1 %any, label %claim, label %exhausted

claim:
  %quarter = lshr i64 %left, 2
  %size = call i64 @llvm.smax.i64(i64 %quarter, i64 1)
  %stop = add i64 %begin, %size
  %attempt = cmpxchg ptr %next.at, i64 %begin, i64 %stop monotonic monotonic
  %claimed = extractvalue { i64, i1 } %attempt, 1
  br i1 %claimed, label %run, label %look

run:
  call void %task(ptr %closure, i64 %begin, i64 %stop, i64 %thread)
  br label %look

exhausted:
  %following = add i64 %owner, 1
  %wraps = icmp eq i64 %following, %threads
  %next.owner = select i1 %wraps, i64 0, i64 %following
  %all.seen = icmp eq i64 %next.owner, %thread
  br i1 %all.seen, label %done, label %share

done:
  ret void
}

; Let no more workers in, and wait for those inside to finish what they have claimed.
define internal void @close_door() nounwind {
entry:
  atomicrmw sub ptr @loop, i32 1 monotonic
  br label %look

look:
  %spins = phi i32 [ 0, %entry ], [ %more.spins, %wait ]
  %door = load atomic i32, ptr @loop acquire, align 4
  %vacant = icmp eq i32 %door, 0
  br i1 %vacant, label %done, label %wait

wait:
  %more.spins = call i32 @back_off(i32 %spins)
  br label %look

done:
  ret void
}

; One step of a wait. After 512 pauses, some microseconds, offer the core to whoever else needs it: that may
; be the very thread that this one is waiting for.
define internal i32 @back_off(i32 %spins) alwaysinline nounwind {
entry:
  %early = icmp ult i32 %spins, 512
  br i1 %early, label %pause, label %yield

pause:
  call void @spin_pause()
  %more = add i32 %spins, 1
  ret i32 %more

yield:
  call i32 @sched_yield()
  ret i32 %spins
}

define internal ptr @worker(ptr %argument) nounwind {
entry:
  %thread = ptrtoint ptr %argument to i64
  %ticket.at = getelementptr %slot, ptr @slots, i64 %thread, i32 3
  br label %summoned

summoned:
  %ticket = load atomic i32, ptr %ticket.at acquire, align 4
  br label %knock

knock:
  %door = phi i32 [ 1, %summoned ], [ %actual, %refused ]
  %entered = add i32 %door, 2
  %attempt = cmpxchg ptr @loop, i32 %door, i32 %entered acquire monotonic
  %inside = extractvalue { i32, i1 } %attempt, 1
  br i1 %inside, label %help, label %refused

refused:
  %actual = extractvalue { i32, i1 } %attempt, 0
  %open = trunc i32 %actual to i1
  br i1 %open, label %knock, label %rest

help:
  %threads = load i64, ptr getelementptr (%loop, ptr @loop, i32 0, i32 1)
  %left = shl i64 %thread, 1
  %right = add i64 %left, 1
  call void @wake(i64 %left, i64 %threads)
  call void @wake(i64 %right, i64 %threads)
  call void @work(i64 %thread)
  atomicrmw sub ptr @loop, i32 2 release
  br label %rest

rest:
  call void @await_ticket(i64 %thread, i32 %ticket)
  br label %summoned
}

; Return once this thread's ticket differs from %seen. Spin for 200 microseconds, which spans the gap between
; calls from Python and costs about what a few wake-ups would; then sleep. While a model runs, spin for 50 milliseconds.
define internal void @await_ticket(i64 %thread, i32 %seen) nounwind {
entry:
  %ticket.at = getelementptr %slot, ptr @slots, i64 %thread, i32 3
  %start = call i64 @now()
  br label %look

look:
  %spins = phi i32 [ 0, %entry ], [ %more.spins, %wait ], [ %more.spins, %clock ]
  %ticket = load atomic i32, ptr %ticket.at monotonic, align 4
  %same = icmp eq i32 %ticket, %seen
  br i1 %same, label %wait, label %done

wait:
  %more.spins = call i32 @back_off(i32 %spins)
  %yielded = icmp eq i32 %more.spins, %spins
  br i1 %yielded, label %clock, label %look

clock:
  %now = call i64 @now()
  %waited = sub i64 %now, %start
  %models = load atomic i32, ptr @models monotonic, align 4
  %is.needed = icmp sgt i32 %models, 0
  %patience = select i1 %is.needed, i64 50000000, i64 200000
  %long = icmp sgt i64 %waited, %patience
  br i1 %long, label %tired, label %look

tired:
  call void @doze(i64 %thread, i32 %seen)
  br label %done

done:
  ret void
}

define internal void @doze(i64 %thread, i32 %seen) nounwind {
entry:
  %ticket.at = getelementptr %slot, ptr @slots, i64 %thread, i32 3
  %asleep.at = getelementptr %slot, ptr @slots, i64 %thread, i32 4
  %mutex = getelementptr %slot, ptr @slots, i64 %thread, i32 6
  %condition = getelementptr %slot, ptr @slots, i64 %thread, i32 7
  call i32 @pthread_mutex_lock(ptr %mutex)
  br label %look

look:
  store atomic i32 1, ptr %asleep.at monotonic, align 4
  fence seq_cst
  %ticket = load atomic i32, ptr %ticket.at monotonic, align 4
  %same = icmp eq i32 %ticket, %seen
  br i1 %same, label %wait, label %done

wait:
  call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)
  br label %look

done:
  store atomic i32 0, ptr %asleep.at monotonic, align 4
  call i32 @pthread_mutex_unlock(ptr %mutex)
  ret void
}
