; A GPU on this machine. Blocks run one after another. In each round, every thread of the block runs until it
; next waits: at a barrier, or for the words that its warp exchanges. runtime/module/manifest.py lists the faults.

; fault, epoch (the number of barriers passed, from 1), round, shared memory, its shadow, the threads,
; and somewhere harmless for a faulty access to go
%Block = type { i32, i32, i64, ptr, ptr, ptr, [32 x i64] }
; block, number, coroutine, its frame, the site at which it waits (odd: a barrier; -1: finished),
; groups of copies committed, of those the ones waited for, of those the ones before the last barrier,
; and the words that it offers in even and in odd rounds
%Thread = type { ptr, i64, ptr, ptr, i32, i32, i32, i32, [2 x [6 x i32]] }
; For a byte of shared memory: the stamp of its last write and of its last read, and the group of the copy that
; wrote it, or 0. A stamp is 2048 * epoch + thread, and thread 2047 stands for several.
%Shadow = type { i32, i32, i32 }

declare ptr @aligned_alloc(i64, i64)
declare ptr @calloc(i64, i64)
declare void @free(ptr)

; Runs a launch unless an earlier one has failed, and returns the first fault.
define internal i32 @kf.simulate(i32 %earlier, ptr %start, ptr %pointers, i64 %blocks, i64 %count, i64 %bytes) nounwind {
entry:
  %state = alloca %Block, align 64
  %padded = add i64 %bytes, 16
  %shadow_bytes = mul i64 %padded, 12
  %shared = call ptr @calloc(i64 %padded, i64 1)
  %shadow = call ptr @calloc(i64 %shadow_bytes, i64 1)
  %thread_end = getelementptr %Thread, ptr null, i64 1
  %thread_bytes = ptrtoint ptr %thread_end to i64
  %threads = call ptr @calloc(i64 %count, i64 %thread_bytes)
  %epoch_at = getelementptr %Block, ptr %state, i32 0, i32 1
  %round_at = getelementptr %Block, ptr %state, i32 0, i32 2
  %shared_at = getelementptr %Block, ptr %state, i32 0, i32 3
  %shadow_at = getelementptr %Block, ptr %state, i32 0, i32 4
  %threads_at = getelementptr %Block, ptr %state, i32 0, i32 5
  %first_site_at = getelementptr %Thread, ptr %threads, i32 0, i32 4
  store i32 %earlier, ptr %state
  store ptr %shared, ptr %shared_at
  store ptr %shadow, ptr %shadow_at
  store ptr %threads, ptr %threads_at
  br label %next_block
next_block:
  %block = phi i64 [0, %entry], [%block_after, %block_done]
  %fault = load i32, ptr %state
  %is_sound = icmp eq i32 %fault, 0
  %has_block = icmp ult i64 %block, %blocks
  %goes_on = and i1 %is_sound, %has_block
  br i1 %goes_on, label %begin_block, label %release
begin_block:
  ; What nobody has written is a NaN in every float type.
  call void @llvm.memset.p0.i64(ptr %shared, i8 -1, i64 %padded, i1 false)
  call void @llvm.memset.p0.i64(ptr %shadow, i8 0, i64 %shadow_bytes, i1 false)
  store i32 1, ptr %epoch_at
  br label %begin_round
begin_round:
  %round = phi i64 [0, %begin_block], [%round_after, %round_done]
  store i64 %round, ptr %round_at
  %is_first = icmp eq i64 %round, 0
  br label %turn
turn:
  %number = phi i64 [0, %begin_round], [%number_after, %turn_done]
  %self = getelementptr %Thread, ptr %threads, i64 %number
  %handle_at = getelementptr %Thread, ptr %self, i32 0, i32 2
  br i1 %is_first, label %begin_thread, label %resume_thread
begin_thread:
  %number_at = getelementptr %Thread, ptr %self, i32 0, i32 1
  %groups_at = getelementptr %Thread, ptr %self, i32 0, i32 5
  store ptr %state, ptr %self
  store i64 %number, ptr %number_at
  call void @llvm.memset.p0.i64(ptr %groups_at, i8 0, i64 12, i1 false)
  %started = call ptr %start(ptr %self, ptr %pointers, ptr %shared, i64 %block, i64 %number)
  store ptr %started, ptr %handle_at
  br label %turn_done
resume_thread:
  %handle = load ptr, ptr %handle_at
  call void @llvm.coro.resume(ptr %handle)
  br label %turn_done
turn_done:
  %site_at = getelementptr %Thread, ptr %self, i32 0, i32 4
  %site = load i32, ptr %site_at
  %first_site = load i32, ptr %first_site_at
  %strayed = icmp ne i32 %site, %first_site
  call void @kf.fail_if(ptr %state, i1 %strayed, i32 5)
  %number_after = add i64 %number, 1
  %has_thread = icmp ult i64 %number_after, %count
  br i1 %has_thread, label %turn, label %all_wait
all_wait:
  %is_barrier = trunc i32 %site to i1
  br i1 %is_barrier, label %publish, label %round_done
publish:
  %writer = phi i64 [0, %all_wait], [%writer_after, %publish]
  %waited_at = getelementptr %Thread, ptr %threads, i64 %writer, i32 6
  %visible_at = getelementptr %Thread, ptr %threads, i64 %writer, i32 7
  %waited = load i32, ptr %waited_at
  store i32 %waited, ptr %visible_at
  %writer_after = add i64 %writer, 1
  %has_writer = icmp ult i64 %writer_after, %count
  br i1 %has_writer, label %publish, label %next_epoch
next_epoch:
  %epoch = load i32, ptr %epoch_at
  %epoch_after = add i32 %epoch, 1
  store i32 %epoch_after, ptr %epoch_at
  br label %round_done
round_done:
  %round_after = add i64 %round, 1
  %fault_now = load i32, ptr %state
  %has_failed = icmp ne i32 %fault_now, 0
  %has_finished = icmp eq i32 %site, -1
  %is_over = or i1 %has_failed, %has_finished
  br i1 %is_over, label %block_done, label %begin_round
block_done:
  %block_after = add i64 %block, 1
  br label %next_block
release:
  %owner = phi i64 [0, %next_block], [%owner_after, %release]
  %frame_at = getelementptr %Thread, ptr %threads, i64 %owner, i32 3
  %frame = load ptr, ptr %frame_at
  call void @free(ptr %frame)
  %owner_after = add i64 %owner, 1
  %has_owner = icmp ult i64 %owner_after, %count
  br i1 %has_owner, label %release, label %done
done:
  call void @free(ptr %threads)
  call void @free(ptr %shadow)
  call void @free(ptr %shared)
  ret i32 %fault
}

define internal void @kf.fail_if(ptr %state, i1 %failed, i32 %fault) alwaysinline nounwind {
  %earlier = load i32, ptr %state
  %is_first = icmp eq i32 %earlier, 0
  %counts = and i1 %failed, %is_first
  %kept = select i1 %counts, i32 %fault, i32 %earlier
  store i32 %kept, ptr %state
  ret void
}

; A thread's registers and local memory. It keeps them from block to block.
define internal ptr @kf.frame(ptr %self, i64 %size) noinline nounwind {
entry:
  %frame_at = getelementptr %Thread, ptr %self, i32 0, i32 3
  %kept = load ptr, ptr %frame_at
  %is_new = icmp eq ptr %kept, null
  br i1 %is_new, label %allocate, label %done
allocate:
  %raised = add i64 %size, 63
  %rounded = and i64 %raised, -64
  %made = call ptr @aligned_alloc(i64 64, i64 %rounded)
  store ptr %made, ptr %frame_at
  br label %done
done:
  %frame = phi ptr [%kept, %entry], [%made, %allocate]
  call void @llvm.memset.p0.i64(ptr %frame, i8 -1, i64 %size, i1 false)
  ret ptr %frame
}

define internal void @kf.pause(ptr %self, i32 %site) alwaysinline nounwind {
  %site_at = getelementptr %Thread, ptr %self, i32 0, i32 4
  store i32 %site, ptr %site_at
  ret void
}

; Checks an access, and returns the address to use. The kind is 0 for global memory; for shared memory,
; 1 is a read, 2 a write and 3 an asynchronous copy.
define internal ptr @kf.touch(ptr %self, ptr %address, ptr %base, i64 %limit, i64 %size, i64 %alignment, i32 %kind) noinline nounwind {
entry:
  %state = load ptr, ptr %self
  %at = ptrtoint ptr %address to i64
  %from = ptrtoint ptr %base to i64
  %offset = sub i64 %at, %from
  %last = sub i64 %limit, %size
  %is_before = icmp slt i64 %offset, 0
  %is_after = icmp sgt i64 %offset, %last
  %is_outside = or i1 %is_before, %is_after
  call void @kf.fail_if(ptr %state, i1 %is_outside, i32 1)
  %excess = urem i64 %offset, %alignment
  %is_askew = icmp ne i64 %excess, 0
  call void @kf.fail_if(ptr %state, i1 %is_askew, i32 2)
  %is_global = icmp eq i32 %kind, 0
  %is_settled = or i1 %is_outside, %is_global
  br i1 %is_settled, label %done, label %in_shared
in_shared:
  %epoch_at = getelementptr %Block, ptr %state, i32 0, i32 1
  %shared_at = getelementptr %Block, ptr %state, i32 0, i32 3
  %shadow_at = getelementptr %Block, ptr %state, i32 0, i32 4
  %threads_at = getelementptr %Block, ptr %state, i32 0, i32 5
  %number_at = getelementptr %Thread, ptr %self, i32 0, i32 1
  %committed_at = getelementptr %Thread, ptr %self, i32 0, i32 5
  %epoch = load i32, ptr %epoch_at
  %shared = load i64, ptr %shared_at
  %shadow = load ptr, ptr %shadow_at
  %threads = load ptr, ptr %threads_at
  %number = load i64, ptr %number_at
  %committed = load i32, ptr %committed_at
  %short_number = trunc i64 %number to i32
  %now = shl i32 %epoch, 11
  %stamp = or i32 %now, %short_number
  %several = or i32 %now, 2047
  %is_read = icmp eq i32 %kind, 1
  %is_copy = icmp eq i32 %kind, 3
  %open_group = add i32 %committed, 1
  %own_group = select i1 %is_copy, i32 %open_group, i32 0
  %start = sub i64 %at, %shared
  %stop = add i64 %start, %size
  br label %byte
byte:
  %position = phi i64 [%start, %in_shared], [%position_after, %byte_done]
  %written_at = getelementptr %Shadow, ptr %shadow, i64 %position, i32 0
  %read_at = getelementptr %Shadow, ptr %shadow, i64 %position, i32 1
  %group_at = getelementptr %Shadow, ptr %shadow, i64 %position, i32 2
  %written = load i32, ptr %written_at
  %read = load i32, ptr %read_at
  %group = load i32, ptr %group_at
  %other_wrote = call i1 @kf.is_rival(i32 %written, i32 %stamp)
  %other_read = call i1 @kf.is_rival(i32 %read, i32 %stamp)
  call void @kf.fail_if(ptr %state, i1 %other_wrote, i32 3)
  %writer = and i32 %written, 2047
  %visible_at = getelementptr %Thread, ptr %threads, i32 %writer, i32 7
  %visible = load i32, ptr %visible_at
  %is_in_flight = icmp sgt i32 %group, %visible
  call void @kf.fail_if(ptr %state, i1 %is_in_flight, i32 4)
  br i1 %is_read, label %note_read, label %note_write
note_read:
  %readers = select i1 %other_read, i32 %several, i32 %stamp
  store i32 %readers, ptr %read_at
  br label %byte_done
note_write:
  call void @kf.fail_if(ptr %state, i1 %other_read, i32 3)
  store i32 %stamp, ptr %written_at
  store i32 %own_group, ptr %group_at
  br label %byte_done
byte_done:
  %position_after = add i64 %position, 1
  %has_byte = icmp ult i64 %position_after, %stop
  br i1 %has_byte, label %byte, label %done
done:
  %harmless = getelementptr %Block, ptr %state, i32 0, i32 6
  %safe = select i1 %is_outside, ptr %harmless, ptr %address
  ret ptr %safe
}

; Whether a stamp is that of another thread, with no barrier since.
define internal i1 @kf.is_rival(i32 %theirs, i32 %own) alwaysinline nounwind {
  %difference = xor i32 %theirs, %own
  %lowered = sub i32 %difference, 1
  %result = icmp ult i32 %lowered, 2047
  ret i1 %result
}

; The copy is made at once, but kf.touch faults on any access to it until its group has been waited for.
define internal void @kf.copy(ptr %self, ptr %destination, ptr %source, i32 %read, i32 %size) noinline nounwind {
  call void @llvm.memset.p0.i32(ptr %destination, i8 0, i32 %size, i1 false)
  call void @llvm.memmove.p0.p0.i32(ptr %destination, ptr %source, i32 %read, i1 false)
  ret void
}

define internal void @kf.commit(ptr %self) noinline nounwind {
  %committed_at = getelementptr %Thread, ptr %self, i32 0, i32 5
  %committed = load i32, ptr %committed_at
  %more = add i32 %committed, 1
  store i32 %more, ptr %committed_at
  ret void
}

define internal void @kf.wait(ptr %self, i32 %pending) noinline nounwind {
  %committed_at = getelementptr %Thread, ptr %self, i32 0, i32 5
  %waited_at = getelementptr %Thread, ptr %self, i32 0, i32 6
  %committed = load i32, ptr %committed_at
  %waited = load i32, ptr %waited_at
  %complete = sub i32 %committed, %pending
  %most = call i32 @llvm.smax.i32(i32 %waited, i32 %complete)
  store i32 %most, ptr %waited_at
  ret void
}

define internal i64 @kf.lane(ptr %self) alwaysinline nounwind {
  %number_at = getelementptr %Thread, ptr %self, i32 0, i32 1
  %number = load i64, ptr %number_at
  %lane = and i64 %number, 31
  ret i64 %lane
}

; The words of a lane of this warp, so many rounds ago.
define internal ptr @kf.words(ptr %self, i64 %lane, i64 %ago) alwaysinline nounwind {
  %state = load ptr, ptr %self
  %round_at = getelementptr %Block, ptr %state, i32 0, i32 2
  %round = load i64, ptr %round_at
  %then = sub i64 %round, %ago
  %parity = and i64 %then, 1
  %own_lane = call i64 @kf.lane(ptr %self)
  %distance = sub i64 %lane, %own_lane
  %words = getelementptr %Thread, ptr %self, i64 %distance, i32 8, i64 %parity
  ret ptr %words
}

define internal void @kf.post(ptr %self, i64 %position, i32 %word) noinline nounwind {
  %lane = call i64 @kf.lane(ptr %self)
  %words = call ptr @kf.words(ptr %self, i64 %lane, i64 0)
  %at = getelementptr i32, ptr %words, i64 %position
  store i32 %word, ptr %at
  ret void
}

; One of the 16-bit halves that a lane offered, the low half of its first word being 0.
define internal i16 @kf.half(ptr %self, i64 %lane, i64 %position) alwaysinline nounwind {
  %words = call ptr @kf.words(ptr %self, i64 %lane, i64 1)
  %at = getelementptr i16, ptr %words, i64 %position
  %half = load i16, ptr %at
  ret i16 %half
}

; shfl.sync.bfly. Both lanes must be among the members.
define internal i32 @kf.peek(ptr %self, i64 %distance, i32 %members) noinline nounwind {
  %state = load ptr, ptr %self
  %lane = call i64 @kf.lane(ptr %self)
  %other = xor i64 %lane, %distance
  %wide = zext i32 %members to i64
  %own_bit = lshr i64 %wide, %lane
  %other_bit = lshr i64 %wide, %other
  %both = and i64 %own_bit, %other_bit
  %are_members = trunc i64 %both to i1
  %strayed = xor i1 %are_members, true
  call void @kf.fail_if(ptr %state, i1 %strayed, i32 5)
  %words = call ptr @kf.words(ptr %self, i64 %other, i64 1)
  %word = load i32, ptr %words
  ret i32 %word
}

; ldmatrix. Lane 8 m + r has offered row r of matrix m. Lane 4 g + t receives the elements (g, 2 t) and
; (g, 2 t + 1) or, if transposed, (2 t, g) and (2 t + 1, g).
define internal i32 @kf.row(ptr %self, i64 %matrix, i1 %transposed) noinline nounwind {
  %lane = call i64 @kf.lane(ptr %self)
  %g = lshr i64 %lane, 2
  %t = and i64 %lane, 3
  %even = shl i64 %t, 1
  %odd = or i64 %even, 1
  %first = shl i64 %matrix, 3
  %low_row = select i1 %transposed, i64 %even, i64 %g
  %high_row = select i1 %transposed, i64 %odd, i64 %g
  %low_column = select i1 %transposed, i64 %g, i64 %even
  %high_column = select i1 %transposed, i64 %g, i64 %odd
  %low_lane = add i64 %first, %low_row
  %high_lane = add i64 %first, %high_row
  %low = call i16 @kf.half(ptr %self, i64 %low_lane, i64 %low_column)
  %high = call i16 @kf.half(ptr %self, i64 %high_lane, i64 %high_column)
  %one = insertelement <2 x i16> poison, i16 %low, i32 0
  %two = insertelement <2 x i16> %one, i16 %high, i32 1
  %word = bitcast <2 x i16> %two to i32
  ret i32 %word
}

; One of a lane's four results of mma, as its bits. Each lane has offered four words of A, then two of B. A row of A
; and a column of B are eight words long, and in lane 4 g + t:
;   word i of A is word t + 4 (i / 2) of row g + 8 (i % 2)
;   word i of B is word t + 4 i of column g
;   result i is at row g + 8 (i / 2), column 2 t + i % 2
define internal i32 @kf.mma(ptr %self, ptr %add_products, i64 %item, i32 %start) noinline nounwind {
entry:
  %lane = call i64 @kf.lane(ptr %self)
  %row_lanes = and i64 %lane, 28
  %t = and i64 %lane, 3
  %twice_t = shl i64 %t, 1
  %item_column = and i64 %item, 1
  %column = or i64 %twice_t, %item_column
  %column_lanes = shl i64 %column, 2
  %lower_rows = lshr i64 %item, 1
  br label %term
term:
  %k = phi i64 [0, %entry], [%k_after, %term]
  %sum = phi i32 [%start, %entry], [%sum_after, %term]
  %holder = and i64 %k, 3
  %k_half = lshr i64 %k, 2
  %a_lane = or i64 %row_lanes, %holder
  %a_half = shl i64 %k_half, 1
  %a_item = or i64 %a_half, %lower_rows
  %b_lane = or i64 %column_lanes, %holder
  %b_item = or i64 %k_half, 4
  %a_words = call ptr @kf.words(ptr %self, i64 %a_lane, i64 1)
  %b_words = call ptr @kf.words(ptr %self, i64 %b_lane, i64 1)
  %a_at = getelementptr i32, ptr %a_words, i64 %a_item
  %b_at = getelementptr i32, ptr %b_words, i64 %b_item
  %a = load i32, ptr %a_at
  %b = load i32, ptr %b_at
  %sum_after = call i32 %add_products(i32 %sum, i32 %a, i32 %b)
  %k_after = add i64 %k, 1
  %has_term = icmp ult i64 %k_after, 8
  br i1 %has_term, label %term, label %done
done:
  ret i32 %sum_after
}
