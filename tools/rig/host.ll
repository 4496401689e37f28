; What to_host.py adds to every module. The functions before @rig.check are those that built_ins.py
; expects of a target.

; rig::emulator::Module, of backends/emulator.hpp.
%rig.Module = type { i32, i32, i32, i32, ptr, ptr, ptr, [4 x ptr], ptr, ptr, i32, i32, i32, ptr }

define internal i32 @rig.item() alwaysinline {
  %value = load i32, ptr @rig_module
  ret i32 %value
}

define internal i32 @rig.group() alwaysinline {
  %value = load i32, ptr getelementptr (%rig.Module, ptr @rig_module, i32 0, i32 1)
  ret i32 %value
}

define internal i32 @rig.group_size() alwaysinline {
  %value = load i32, ptr getelementptr (%rig.Module, ptr @rig_module, i32 0, i32 2)
  ret i32 %value
}

define internal i32 @rig.group_count() alwaysinline {
  %value = load i32, ptr getelementptr (%rig.Module, ptr @rig_module, i32 0, i32 3)
  ret i32 %value
}

define internal void @rig.barrier(i32 %site) alwaysinline {
  %barrier = load ptr, ptr getelementptr (%rig.Module, ptr @rig_module, i32 0, i32 4)
  call void %barrier(i32 %site)
  ret void
}

; Comes before each access. That is bad if it is misaligned, or if its byte number %extent lies in
; the page's worth of bytes after the end of an array. emulator.hpp explains the table of ends.
define internal void @rig.check(i64 %address, i64 %bytes, i64 %alignment, i64 %extent) alwaysinline {
  %mask = sub i64 %alignment, 1
  %low_bits = and i64 %address, %mask
  %is_misaligned = icmp ne i64 %low_bits, 0
  %last = add i64 %address, %extent
  %page = lshr i64 %last, 12
  %index = and i64 %page, 1048575
  %ends = load ptr, ptr getelementptr (%rig.Module, ptr @rig_module, i32 0, i32 6)
  %entry = getelementptr i64, ptr %ends, i64 %index
  %end = load i64, ptr %entry
  %excess = sub i64 %last, %end
  %is_past_end = icmp ult i64 %excess, 4096
  %is_bad = or i1 %is_misaligned, %is_past_end
  br i1 %is_bad, label %bad, label %good
bad:
  %bad_access = load ptr, ptr getelementptr (%rig.Module, ptr @rig_module, i32 0, i32 5)
  call void %bad_access(i64 %address, i64 %bytes, i64 %alignment)
  unreachable
good:
  ret void
}
