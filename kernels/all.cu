// Every kernel, as the one module that becomes crates/cuda/kernels.ptx and that the emulator
// compiles.
#include "attention.cu"
#include "attention_merge.cu"
#include "elementwise.cu"
#include "experts.cu"
#include "kv_write.cu"
#include "quantized.cu"
#include "recurrence.cu"
#include "sample.cu"
