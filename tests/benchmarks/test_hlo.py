from benchmarks.hlo import list_kernels

HLO_TEXT = """
%sliced (stack: f32[3,100], index: s32[]) -> bf16[1,100] {
  %stack = f32[3,100]{1,0} parameter(0)
  %index = s32[] parameter(1)
  %row = f32[1,100]{1,0} dynamic-slice(%stack, %index), dynamic_slice_sizes={1,100}
  ROOT %converted = bf16[1,100]{1,0} convert(%row)
}

%body (state: (f32[3,100], s32[])) -> (f32[3,100], s32[]) {
  %state = (f32[3,100]{1,0}, s32[]) parameter(0)
  %stack.1 = f32[3,100]{1,0} get-tuple-element(%state), index=0
  %index.1 = s32[] get-tuple-element(%state), index=1
  %cast = bf16[1,100]{1,0} fusion(%stack.1, %index.1), kind=kLoop, calls=%sliced, metadata={op_name="a/cast"}
  ROOT %next = (f32[3,100]{1,0}, s32[]) tuple(%stack.1, %index.1)
}

ENTRY %main (input: (f32[3,100], s32[]), x: bf16[8,8]) -> (bf16[8,8], s8[4096]) {
  %input = (f32[3,100]{1,0}, s32[]) parameter(0)
  %x = bf16[8,8]{1,0} parameter(1)
  %loop = (f32[3,100]{1,0}, s32[]) while(%input), body=%body, backend_config={"known_trip_count":{"n":"3"}}
  ROOT %gemm = (bf16[8,8]{1,0}, s8[4096]{0}) custom-call(%x, %x), metadata={op_name="a/matmul"}
}
"""


def test_list_kernels_counts_loop_iterations_and_slices_but_not_workspace():
    assert list_kernels(HLO_TEXT) == [("a/cast", 3, 3 * (400 + 4 + 200)), ("a/matmul", 1, 3 * 128)]
