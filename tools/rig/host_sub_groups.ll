; What sub_groups.py adds to a module that has sub-group built-ins, beside @rig.sub_group_size.

; rig::emulator::Operands, of backends/emulator.hpp.
%rig.Operands = type { <8 x i32>, <8 x i32>, <8 x float>, <8 x float> }

define internal i32 @rig.sub_group() alwaysinline {
  %item = call i32 @rig.item()
  %size = call i32 @rig.sub_group_size()
  %value = udiv i32 %item, %size
  ret i32 %value
}

define internal i32 @rig.lane() alwaysinline {
  %item = call i32 @rig.item()
  %size = call i32 @rig.sub_group_size()
  %value = urem i32 %item, %size
  ret i32 %value
}

define internal i32 @rig.lane_count() alwaysinline {
  %size = call i32 @rig.sub_group_size()
  %sub_group = call i32 @rig.sub_group()
  %items = call i32 @rig.group_size()
  %first = mul i32 %sub_group, %size
  %rest = sub i32 %items, %first
  %value = call i32 @llvm.umin.i32(i32 %rest, i32 %size)
  ret i32 %value
}

define internal i32 @rig.sub_group_count() alwaysinline {
  %size = call i32 @rig.sub_group_size()
  %items = call i32 @rig.group_size()
  %last_item = sub i32 %items, 1
  %last = udiv i32 %last_item, %size
  %value = add i32 %last, 1
  ret i32 %value
}

; The member of rig::emulator::SubGroupCalls with this index.
define internal ptr @rig.member(i32 %index) alwaysinline {
  %calls = getelementptr %rig.Module, ptr @rig_module, i32 0, i32 7
  %member = getelementptr ptr, ptr %calls, i32 %index
  %value = load ptr, ptr %member
  ret ptr %value
}

define internal void @rig.block_read(i32 %site, ptr addrspace(1) %start, i64 %bytes) alwaysinline {
  %address = ptrtoint ptr addrspace(1) %start to i64
  %block_read = call ptr @rig.member(i32 0)
  call void %block_read(i32 %site, i64 %address, i64 %bytes)
  ret void
}

define internal i32 @rig.shuffle(i32 %site, i32 %word, i32 %from, i32 %is_broadcast) alwaysinline {
  %shuffle = call ptr @rig.member(i32 1)
  %value = call i32 %shuffle(i32 %site, i32 %word, i32 %from, i32 %is_broadcast)
  ret i32 %value
}

; This lane's Operands, which start with its part of A.
define internal ptr @rig.operands() alwaysinline {
  %all = call ptr @rig.member(i32 3)
  %lane = call i32 @rig.lane()
  %own = getelementptr %rig.Operands, ptr %all, i32 %lane
  ret ptr %own
}

; The caller has stored A, whose type depends on %width.
define internal <8 x float> @rig.multiply(
    i32 %site, i32 %width, i32 %is_bfloat16, <8 x i32> %b, <8 x float> %c) alwaysinline {
  %own = call ptr @rig.operands()
  %to_b = getelementptr %rig.Operands, ptr %own, i32 0, i32 1
  %to_c = getelementptr %rig.Operands, ptr %own, i32 0, i32 2
  %from_d = getelementptr %rig.Operands, ptr %own, i32 0, i32 3
  store <8 x i32> %b, ptr %to_b
  store <8 x float> %c, ptr %to_c
  %multiply = call ptr @rig.member(i32 2)
  call void %multiply(i32 %site, i32 %width, i32 %is_bfloat16)
  %d = load <8 x float>, ptr %from_d
  ret <8 x float> %d
}
