; A call from Python whose arrays are already what the kernel expects. Checking them here takes a tenth of the
; time that Python would. Any other call is declined, and runtime/module/arguments.py converts or refuses it.
;
; It uses CPython's stable ABI, and the fields of an array that NumPy's own ABI fixes. runtime/cpu/support.py defines
; @object_bytes, the size of an object's header, whose last word is the object's type.

; What follows the header of a NumPy array.
%array = type {
  ptr,           ; 0 data
  i32,           ; 1 rank
  ptr,           ; 2 shape
  ptr,           ; 3 strides
  ptr,
  ptr,           ; 5 dtype
  i32            ; 6 flags
}

; What one dimension of an array may be, and what it tells the kernel.
%dimension = type {
  i64, i64,      ; 0, 1 the least and the most extent
  i64,           ; 2 how much the extent exceeds its size
  ptr,           ; 3 that size's place among the shapes, or null if the extent is fixed
  ptr            ; 4 its pitch's place among the shapes, or null if it has none
}

; What one array must be, and where the kernel looks for it.
%tensor = type {
  ptr,           ; 0 dtype
  i64,           ; 1 rank
  ptr,           ; 2 dimensions
  i64,           ; 3 the bytes that the array of this call spans
  ptr,           ; 4 its place among the kernel's arguments
  i64            ; 5 the bytes of an element
}

%description = type {
  ptr,           ; 0 the type numpy.ndarray
  ptr,           ; 1 tensors: the inputs that the caller gives, then the outputs
  i64,           ; 2 the number of those inputs
  i64,           ; 3 the number of outputs
  ptr,           ; 4 the function that packs constants, or null
  ptr,           ; 5 the kernel
  ptr,           ; 6 arguments
  ptr,           ; 7 context
  ptr,           ; 8 shapes
  i64            ; 9 how many of those, from the first, are sizes to read from the arrays
}

declare i64 @llvm.smax.i64(i64, i64)
declare ptr @PyBool_FromLong(i64)
declare ptr @PyCFunction_NewEx(ptr, ptr, ptr)
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare ptr @PyLong_AsVoidPtr(ptr)
declare i32 @PyObject_RichCompareBool(ptr, ptr, i32)
declare ptr @PyTuple_GetItem(ptr, i64)
declare i64 @PyTuple_Size(ptr)

@name = internal constant [5 x i8] c"call\00"
@method = internal global { ptr, ptr, i32, ptr } { ptr @name, ptr @call, i32 128, ptr null }   ; METH_FASTCALL

; Takes a %description's address as a Python integer. Returns a Python function of two tuples, inputs and outputs.
define ptr @kf_make_call(ptr %description.object) nounwind {
  %function = call ptr @PyCFunction_NewEx(ptr @method, ptr %description.object, ptr null)
  ret ptr %function
}

; True if the kernel ran. A fault counts as declining, so that the other path meets it again and reports it.
define internal ptr @call(ptr %description.object, ptr %tuples, i64 %two) nounwind {
entry:
  %description.at = call ptr @PyLong_AsVoidPtr(ptr %description.object)
  %description = load %description, ptr %description.at
  %type = extractvalue %description %description, 0
  %tensors = extractvalue %description %description, 1
  %input.count = extractvalue %description %description, 2
  %output.count = extractvalue %description %description, 3
  %pair = load [2 x ptr], ptr %tuples
  %inputs = extractvalue [2 x ptr] %pair, 0
  %outputs = extractvalue [2 x ptr] %pair, 1
  %results = getelementptr %tensor, ptr %tensors, i64 %input.count
  ; A size of -1 has not been read yet.
  %shapes = extractvalue %description %description, 8
  %size.count = extractvalue %description %description, 9
  call void @forget(ptr %shapes, i64 %size.count)
  ; The flags are ALIGNED; and for outputs, WRITEABLE.
  %inputs.fit = call i1 @take_all(ptr %inputs, i64 %input.count, ptr %tensors, ptr %type, i32 u0x100)
  %outputs.fit = call i1 @take_all(ptr %outputs, i64 %output.count, ptr %results, ptr %type, i32 u0x500)
  %all.fit = and i1 %inputs.fit, %outputs.fit
  br i1 %all.fit, label %separate, label %done

separate:
  %end = getelementptr %tensor, ptr %results, i64 %output.count
  %overlapping = call i1 @overlap(ptr %tensors, ptr %results, ptr %end)
  br i1 %overlapping, label %done, label %start

start:
  %prepare = extractvalue %description %description, 4
  %kernel = extractvalue %description %description, 5
  %arguments = extractvalue %description %description, 6
  %context = extractvalue %description %description, 7
  %thread = call ptr @PyEval_SaveThread()
  %packed = icmp eq ptr %prepare, null
  br i1 %packed, label %run, label %pack

pack:
  %pack.fault = call i32 %prepare(ptr %arguments, ptr null, ptr %context)
  %has.packed = icmp eq i32 %pack.fault, 0
  br i1 %has.packed, label %run, label %finish

run:
  %fault = call i32 %kernel(ptr %arguments, ptr %shapes, ptr %context)
  %has.run = icmp eq i32 %fault, 0
  br label %finish

finish:
  %succeeded = phi i1 [ false, %pack ], [ %has.run, %run ]
  call void @PyEval_RestoreThread(ptr %thread)
  br label %done

done:
  %outcome = phi i1 [ false, %entry ], [ false, %separate ], [ %succeeded, %finish ]
  %number = zext i1 %outcome to i64
  %answer = call ptr @PyBool_FromLong(i64 %number)
  ret ptr %answer
}

define internal void @forget(ptr %sizes, i64 %count) alwaysinline nounwind {
entry:
  br label %look

look:
  %index = phi i64 [ 0, %entry ], [ %following, %clear ]
  %more = icmp slt i64 %index, %count
  br i1 %more, label %clear, label %done

clear:
  %size.at = getelementptr i64, ptr %sizes, i64 %index
  store volatile i64 -1, ptr %size.at   ; volatile, or the loop would become a call of memset
  %following = add i64 %index, 1
  br label %look

done:
  ret void
}

; Whether a tuple holds exactly %count arrays, and @take accepts each.
define internal i1 @take_all(ptr %tuple, i64 %count, ptr %tensors, ptr %type, i32 %flags) nounwind {
entry:
  %size = call i64 @PyTuple_Size(ptr %tuple)
  %complete = icmp eq i64 %size, %count
  br i1 %complete, label %look, label %no

look:
  %index = phi i64 [ 0, %entry ], [ %following, %take ]
  %more = icmp slt i64 %index, %count
  br i1 %more, label %take, label %yes

take:
  %object = call ptr @PyTuple_GetItem(ptr %tuple, i64 %index)
  %tensor = getelementptr %tensor, ptr %tensors, i64 %index
  %taken = call i1 @take(ptr %object, ptr %tensor, ptr %type, i32 %flags)
  %following = add i64 %index, 1
  br i1 %taken, label %look, label %no

yes:
  ret i1 true

no:
  ret i1 false
}

; If an object is a plain array with these flags, and the tensor's dtype and layout, hand its data to the kernel.
define internal i1 @take(ptr %object, ptr %tensor.at, ptr %type, i32 %flags) alwaysinline nounwind {
entry:
  %header = load i64, ptr @object_bytes
  %array.at = getelementptr i8, ptr %object, i64 %header
  %its.type.at = getelementptr ptr, ptr %array.at, i64 -1
  %its.type = load ptr, ptr %its.type.at
  %is.array = icmp eq ptr %its.type, %type
  br i1 %is.array, label %compare, label %no

compare:
  %array = load %array, ptr %array.at
  %tensor = load %tensor, ptr %tensor.at
  %its.flags = extractvalue %array %array, 6
  %shared.flags = and i32 %its.flags, %flags
  %has.flags = icmp eq i32 %shared.flags, %flags
  %its.dtype = extractvalue %array %array, 5
  %dtype = extractvalue %tensor %tensor, 0
  %equal = call i32 @PyObject_RichCompareBool(ptr %its.dtype, ptr %dtype, i32 2)   ; Py_EQ
  %has.dtype = icmp eq i32 %equal, 1
  %its.short.rank = extractvalue %array %array, 1
  %its.rank = zext i32 %its.short.rank to i64
  %rank = extractvalue %tensor %tensor, 1
  %has.rank = icmp eq i64 %its.rank, %rank
  %has.both = and i1 %has.flags, %has.dtype
  %has.all = and i1 %has.both, %has.rank
  br i1 %has.all, label %measure, label %no

measure:
  %fits = call i1 @take_layout(ptr %array.at, ptr %tensor.at)
  br i1 %fits, label %yes, label %no

yes:
  %data = extractvalue %array %array, 0
  %place = extractvalue %tensor %tensor, 4
  store ptr %data, ptr %place
  ret i1 true

no:
  ret i1 false
}

; Whether an array is dense, or a prefix of a dense one along the dimensions with pitches, and its extents fit. If so,
; its sizes and pitches are among the shapes. Dimensions are visited from the last. An empty array is declined.
define internal i1 @take_layout(ptr %array.at, ptr %tensor.at) nounwind {
entry:
  %array = load %array, ptr %array.at
  %shape = extractvalue %array %array, 2
  %strides = extractvalue %array %array, 3
  %tensor = load %tensor, ptr %tensor.at
  %rank = extractvalue %tensor %tensor, 1
  %dimensions = extractvalue %tensor %tensor, 2
  %element = extractvalue %tensor %tensor, 5
  br label %look

look:
  %left = phi i64 [ %rank, %entry ], [ %axis, %advance ]
  %step = phi i64 [ %element, %entry ], [ %outer.step, %advance ]   ; the stride that this dimension must have
  %span = phi i64 [ %element, %entry ], [ %wider.span, %advance ]
  %more = icmp sgt i64 %left, 0
  br i1 %more, label %measure, label %yes

measure:
  %axis = sub i64 %left, 1
  %extent.at = getelementptr i64, ptr %shape, i64 %axis
  %extent = load i64, ptr %extent.at
  %stride.at = getelementptr i64, ptr %strides, i64 %axis
  %stride = load i64, ptr %stride.at
  %dimension.at = getelementptr %dimension, ptr %dimensions, i64 %axis
  %dimension = load %dimension, ptr %dimension.at
  %least = extractvalue %dimension %dimension, 0
  %most = extractvalue %dimension %dimension, 1
  %has.least = icmp sge i64 %extent, %least
  %has.most = icmp sle i64 %extent, %most
  %has.any = icmp sgt i64 %extent, 0
  %is.single = icmp eq i64 %extent, 1
  %has.step = icmp eq i64 %stride, %step
  %steps.well = or i1 %is.single, %has.step
  %is.within = and i1 %has.least, %has.most
  %is.usable = and i1 %has.any, %steps.well
  %fits = and i1 %is.within, %is.usable
  br i1 %fits, label %size, label %no

size:
  %size.at = extractvalue %dimension %dimension, 3
  %is.fixed = icmp eq ptr %size.at, null
  br i1 %is.fixed, label %pitch, label %read.size

read.size:
  %offset = extractvalue %dimension %dimension, 2
  %value = sub i64 %extent, %offset
  %earlier = load i64, ptr %size.at
  store i64 %value, ptr %size.at
  %is.first = icmp eq i64 %earlier, -1
  %is.same = icmp eq i64 %earlier, %value
  %agrees = or i1 %is.first, %is.same
  br i1 %agrees, label %pitch, label %no

pitch:
  %pitch.at = extractvalue %dimension %dimension, 4
  %is.dense = icmp eq ptr %pitch.at, null
  br i1 %is.dense, label %advance, label %read.pitch

read.pitch:   ; The first dimension never has one. If the quotient is not exact, the next check fails.
  %outer.stride.at = getelementptr i64, ptr %stride.at, i64 -1
  %outer.stride = load i64, ptr %outer.stride.at
  %quotient = sdiv i64 %outer.stride, %step
  %found = call i64 @llvm.smax.i64(i64 %quotient, i64 %extent)
  store i64 %found, ptr %pitch.at
  br label %advance

advance:
  %stored = phi i64 [ %extent, %pitch ], [ %found, %read.pitch ]
  %outer.step = mul i64 %step, %stored
  %last = sub i64 %extent, 1
  %reach = mul i64 %last, %step
  %wider.span = add i64 %span, %reach
  br label %look

yes:
  %span.at = getelementptr %tensor, ptr %tensor.at, i32 0, i32 3
  store i64 %span, ptr %span.at
  ret i1 true

no:
  ret i1 false
}

; Whether any tensor from %results to %end shares memory with an earlier one, counting from %first.
define internal i1 @overlap(ptr %first, ptr %results, ptr %end) nounwind {
entry:
  br label %outer

outer:
  %result = phi ptr [ %results, %entry ], [ %next.result, %inner ]
  %next.result = getelementptr %tensor, ptr %result, i64 1
  %more.results = icmp ult ptr %result, %end
  br i1 %more.results, label %inner, label %no

inner:
  %other = phi ptr [ %first, %outer ], [ %next.other, %compare ]
  %more.others = icmp ult ptr %other, %result
  br i1 %more.others, label %compare, label %outer

compare:
  %one.way = call i1 @starts_before_end(ptr %result, ptr %other)
  %other.way = call i1 @starts_before_end(ptr %other, ptr %result)
  %shared = and i1 %one.way, %other.way
  %next.other = getelementptr %tensor, ptr %other, i64 1
  br i1 %shared, label %yes, label %inner

yes:
  ret i1 true

no:
  ret i1 false
}

define internal i1 @starts_before_end(ptr %a.at, ptr %b.at) alwaysinline nounwind {
  %a = load %tensor, ptr %a.at
  %a.place = extractvalue %tensor %a, 4
  %a.start = load ptr, ptr %a.place
  %b = load %tensor, ptr %b.at
  %b.place = extractvalue %tensor %b, 4
  %b.start = load ptr, ptr %b.place
  %b.bytes = extractvalue %tensor %b, 3
  %b.end = getelementptr i8, ptr %b.start, i64 %b.bytes
  %before = icmp ult ptr %a.start, %b.end
  ret i1 %before
}
