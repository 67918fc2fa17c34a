; A PyTorch tensor as a NumPy array over the same memory. DLPack's Python protocol takes thirty times as long,
; and NumPy's side of it knows no bfloat16. This uses DLPack's table of C functions, and NumPy's.

%dltensor = type {
  ptr,           ; 0 data
  i32, i32,      ; 1 the kind of device, and its number
  i32,           ; 3 rank
  i8, i8, i16,   ; 4 the kind of number, 5 its bits, and lanes
  ptr,           ; 7 shape
  ptr,           ; 8 strides, in elements
  i64            ; 9 the offset from data, in bytes
}

%tools = type {
  ptr,           ; 0 the type torch.Tensor
  ptr,           ; 1 the type numpy.ndarray
  ptr,           ; 2 the text "is_neg"
  ptr,           ; 3 False
  ptr,           ; 4 NumPy's dtypes, or nulls, at 32 * kind + bytes
  ptr,           ; 5 dltensor_from_py_object_no_sync
  ptr,           ; 6 PyArray_NewFromDescr
  ptr            ; 7 PyArray_SetBaseObject
}

declare ptr @PyCFunction_NewEx(ptr, ptr, ptr)
declare void @PyErr_Clear()
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyObject_CallMethodObjArgs(ptr, ptr, ...)
declare ptr @PyObject_Type(ptr)
declare i32 @PyType_IsSubtype(ptr, ptr)
declare void @Py_DecRef(ptr)
declare void @Py_IncRef(ptr)

@name = internal constant [5 x i8] c"view\00"
@method = internal global { ptr, ptr, i32, ptr } { ptr @name, ptr @view, i32 8, ptr null }   ; METH_O

; Takes the address of a %tools as a Python integer. Returns a Python function of one object.
define ptr @kf_make_view(ptr %tools.object) nounwind {
  %function = call ptr @PyCFunction_NewEx(ptr @method, ptr %tools.object, ptr null)
  ret ptr %function
}

; The array, which keeps the tensor alive; or the object itself, unless it is a tensor that an array can show.
define internal ptr @view(ptr %tools.object, ptr %object) nounwind {
entry:
  %tensor.at = alloca %dltensor
  %steps = alloca [64 x i64]
  %tools.at = call ptr @PyLong_AsVoidPtr(ptr %tools.object)
  %tools = load %tools, ptr %tools.at
  ; Either the caller or the array gets this reference.
  call void @Py_IncRef(ptr %object)
  %tensor.type = extractvalue %tools %tools, 0
  %its.type = call ptr @PyObject_Type(ptr %object)
  %subtype = call i32 @PyType_IsSubtype(ptr %its.type, ptr %tensor.type)
  call void @Py_DecRef(ptr %its.type)
  %is.tensor = icmp ne i32 %subtype, 0
  br i1 %is.tensor, label %ask, label %decline

ask:
  ; PyTorch can negate a view by setting a bit, which DLPack does not carry.
  %is_neg = extractvalue %tools %tools, 2
  %false = extractvalue %tools %tools, 3
  %negated = call ptr (ptr, ptr, ...) @PyObject_CallMethodObjArgs(ptr %object, ptr %is_neg, ptr null)
  call void @Py_DecRef(ptr %negated)
  %is.plain = icmp eq ptr %negated, %false
  br i1 %is.plain, label %describe, label %forgive

describe:
  %from.object = extractvalue %tools %tools, 5
  %error = call i32 %from.object(ptr %object, ptr %tensor.at)
  %described = icmp eq i32 %error, 0
  br i1 %described, label %check, label %forgive

check:
  %tensor = load %dltensor, ptr %tensor.at
  %data = extractvalue %dltensor %tensor, 0
  %device = extractvalue %dltensor %tensor, 1
  %rank = extractvalue %dltensor %tensor, 3
  %short.kind = extractvalue %dltensor %tensor, 4
  %short.bits = extractvalue %dltensor %tensor, 5
  %kind = zext i8 %short.kind to i64
  %bits = zext i8 %short.bits to i64
  %bytes = lshr i64 %bits, 3
  %dtypes = extractvalue %tools %tools, 4
  %dtype.at = getelementptr [32 x ptr], ptr %dtypes, i64 %kind, i64 %bytes
  %dtype = load ptr, ptr %dtype.at
  %has.data = icmp ne ptr %data, null
  %has.dtype = icmp ne ptr %dtype, null
  %on.cpu = icmp eq i32 %device, 1
  %has.room = icmp ule i32 %rank, 64
  %has.both = and i1 %has.data, %has.dtype
  %is.near = and i1 %on.cpu, %has.room
  %fits = and i1 %has.both, %is.near
  %strides = extractvalue %dltensor %tensor, 8
  br i1 %fits, label %look, label %decline

look:
  %axis = phi i32 [ 0, %check ], [ %following, %scale ]
  %more = icmp slt i32 %axis, %rank
  br i1 %more, label %scale, label %make

scale:
  %stride.at = getelementptr i64, ptr %strides, i32 %axis
  %stride = load i64, ptr %stride.at
  %step = mul i64 %stride, %bytes
  %step.at = getelementptr i64, ptr %steps, i32 %axis
  store i64 %step, ptr %step.at
  %following = add i32 %axis, 1
  br label %look

make:
  %array.type = extractvalue %tools %tools, 1
  %new.array = extractvalue %tools %tools, 6
  %shape = extractvalue %dltensor %tensor, 7
  %offset = extractvalue %dltensor %tensor, 9
  %start = getelementptr i8, ptr %data, i64 %offset
  call void @Py_IncRef(ptr %dtype)
  ; The flag is WRITEABLE. NumPy works out the others.
  %array = call ptr %new.array(ptr %array.type, ptr %dtype, i32 %rank, ptr %shape, ptr %steps, ptr %start, i32 u0x400, ptr null)
  %made = icmp ne ptr %array, null
  br i1 %made, label %own, label %forgive

own:
  %set.base = extractvalue %tools %tools, 7
  call i32 %set.base(ptr %array, ptr %object)
  ret ptr %array

forgive:
  call void @PyErr_Clear()
  br label %decline

decline:
  ret ptr %object
}
