; What to_ptx.py adds to every module: the functions that built_ins.py expects of a target.

define internal i32 @rig.item() alwaysinline {
  %value = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  ret i32 %value
}

define internal i32 @rig.group() alwaysinline {
  %value = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  ret i32 %value
}

define internal i32 @rig.group_size() alwaysinline {
  %value = call i32 @llvm.nvvm.read.ptx.sreg.ntid.x()
  ret i32 %value
}

define internal i32 @rig.group_count() alwaysinline {
  %value = call i32 @llvm.nvvm.read.ptx.sreg.nctaid.x()
  ret i32 %value
}

define internal void @rig.barrier(i32 %site) alwaysinline convergent {
  call void @llvm.nvvm.barrier0()
  ret void
}
