// What we rely on of ggml's memory layout, in the pinned llama.cpp. Much of it is private, so it is
// stated here, and a test holds it against that version's own headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace ggml {

enum class Type : int32_t {
  F32 = 0,
  F16 = 1,
  Q4_0 = 2,
  Q4_1 = 3,
  Q5_0 = 6,
  Q5_1 = 7,
  Q8_0 = 8,
  Q2_K = 10,
  Q3_K = 11,
  Q4_K = 12,
  Q5_K = 13,
  Q6_K = 14,
  IQ2_XXS = 16,
  IQ2_XS = 17,
  IQ3_XXS = 18,
  IQ4_NL = 20,
  IQ3_S = 21,
  IQ2_S = 22,
  IQ4_XS = 23,
  I32 = 26,
  I64 = 27,
  BF16 = 30,
  MXFP4 = 39,
};

enum class Op : int32_t {
  NONE = 0,
  ADD = 2,
  ADD_ID = 3,
  MUL = 6,
  DIV = 7,
  SUM_ROWS = 14,
  CONCAT = 21,
  NORM = 23,
  RMS_NORM = 24,
  MUL_MAT = 28,
  MUL_MAT_ID = 29,
  SCALE = 31,
  CPY = 33,
  CONT = 34,
  RESHAPE = 35,
  VIEW = 36,
  PERMUTE = 37,
  TRANSPOSE = 38,
  GET_ROWS = 39,
  SET_ROWS = 41,
  SOFT_MAX = 43,
  ROPE = 45,
  CLAMP = 47,
  ARGSORT = 66,
  FLASH_ATTN_EXT = 71,
  SSM_CONV = 73,
  GATED_DELTA_NET = 83,
  UNARY = 89,
  CUSTOM = 93,
  GLU = 98,
};
enum class UnaryOp : int32_t { SIGMOID = 7, GELU = 8, SILU = 10, SOFTPLUS = 15 };
enum class GluOp : int32_t { GEGLU = 1, SWIGLU = 2, SWIGLU_OAI = 3 };

constexpr int32_t TENSOR_FLAG_COMPUTE = 16;
constexpr int32_t ROPE_TYPE_NORMAL = 0;
constexpr int32_t ROPE_TYPE_NEOX = 2;
constexpr int32_t ROPE_TYPE_MROPE = 8;
constexpr int32_t ROPE_TYPE_IMROPE = 40;
constexpr int32_t SORT_ORDER_DESC = 1;
constexpr int32_t PREC_Q8 = 30;
constexpr int32_t STATUS_ALLOC_FAILED = -2;
constexpr int32_t N_TASKS_MAX = -1;

struct Tensor {
  Type type;
  void* buffer;
  int64_t ne[4];  // elements along each axis
  size_t nb[4];   // bytes between them
  Op op;
  int32_t op_params[16];
  int32_t flags;
  Tensor* src[10];
  Tensor* view_src;
  size_t view_offs;
  void* data;
  char name[64];
  void* extra;  // set on weights that llama.cpp has repacked
  char padding[8];

  template <class T = char>
  T* row(int64_t i1, int64_t i2 = 0, int64_t i3 = 0) const {
    return reinterpret_cast<T*>(static_cast<char*>(data) + i1 * nb[1] + i2 * nb[2] + i3 * nb[3]);
  }
  int64_t rows() const { return ne[1] * ne[2] * ne[3]; }
  bool has_float_rows() const { return type == Type::F32 && nb[0] == sizeof(float); }
  bool has_packed_floats() const {
    return has_float_rows() && nb[1] == ne[0] * nb[0] && (ne[2] == 1 || nb[2] == ne[1] * nb[1]) &&
           (ne[3] == 1 || nb[3] == ne[2] * ne[1] * nb[1]);
  }
  const Tensor& root() const { return view_src ? *view_src : *this; }
  // A weight, a cache or an input: it is in memory before the graph starts.
  bool given() const { return root().op == Op::NONE; }
  // A view, an empty tensor, or a node that this batch leaves out.
  bool does_nothing() const {
    bool view = op == Op::NONE || op == Op::RESHAPE || op == Op::VIEW || op == Op::PERMUTE ||
                op == Op::TRANSPOSE;
    return view || !(flags & TENSOR_FLAG_COMPUTE) || !ne[0] || !rows();
  }
  float float_param(int index) const {
    float value;
    std::memcpy(&value, op_params + index, sizeof value);
    return value;
  }
};

using Decode = void (*)(const void* records, float* values, int64_t count);
struct TypeTraits {
  const char* name;
  int64_t sizes[3];
  bool is_quantized;
  Decode to_float;
  void* from_float;
};

struct CustomParams {
  void (*fun)(Tensor* node, int thread, int threads, void* userdata);
  int n_tasks;
  void* userdata;
};

struct Graph {
  int size, n_nodes, n_leafs;
  Tensor** nodes;
  void* others[8];
  uint64_t uid;
};

struct Backend {
  void* guid;
  void* get_name;
  void (*free)(Backend*);
  void* transfers_and_plans[10];
  int32_t (*graph_compute)(Backend*, Graph*);
  void* events[2];
  void (*graph_optimize)(Backend*, Graph*, void*);
  void* device;
  struct CpuContext {
    int n_threads;
  }* context;
};

struct Buffer {
  void* transfers[9];
  void (*clear)(Buffer*, uint8_t value);
  void* others[4];
  void* type;
  char* context;  // on the CPU, its memory
  size_t size;
  int32_t usage;
};

struct BufferType {
  void* get_name;
  Buffer* (*alloc_buffer)(BufferType*, size_t);
};

struct Device {
  void* getters[5];
  Backend* (*init_backend)(Device*, const char*);
  BufferType* (*get_buffer_type)(Device*);
};

}  // namespace ggml
