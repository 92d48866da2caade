#include "formats.h"

#include "codebooks.h"
#include "halves.h"
#include "panel.h"

namespace kernels {

using ggml::Type;

template <class W>
constexpr Format FORMAT{W::SIZE, W::BYTES, sizeof(typename W::Column), quantise_column<W>,
                        multiply_block<W>};

const Format* format_of(Type type) {
  switch (type) {
    case Type::Q4_0: return &FORMAT<Q4_0>;
    case Type::Q4_1: return &FORMAT<Q4_1>;
    case Type::Q5_0: return &FORMAT<Q5_0>;
    case Type::Q5_1: return &FORMAT<Q5_1>;
    case Type::Q8_0: return &FORMAT<Q8_0>;
    case Type::Q2_K: return &FORMAT<Q2_K>;
    case Type::Q3_K: return &FORMAT<Q3_K>;
    case Type::Q4_K: return &FORMAT<Q4_K>;
    case Type::Q5_K: return &FORMAT<Q5_K>;
    case Type::Q6_K: return &FORMAT<Q6_K>;
    case Type::IQ2_XXS: return &FORMAT<IQ2_XXS>;
    case Type::IQ2_XS: return &FORMAT<IQ2_XS>;
    case Type::IQ2_S: return &FORMAT<IQ2_S>;
    case Type::IQ3_XXS: return &FORMAT<IQ3_XXS>;
    case Type::IQ3_S: return &FORMAT<IQ3_S>;
    case Type::IQ4_NL: return &FORMAT<IQ4_NL>;
    case Type::IQ4_XS: return &FORMAT<IQ4_XS>;
    case Type::MXFP4: return &FORMAT<MXFP4>;
    case Type::F16: return &FORMAT<F16>;
    case Type::BF16: return &FORMAT<BF16>;
    case Type::F32: return &FORMAT<F32>;
    default: return nullptr;
  }
}

size_t block_scratch_bytes(int columns) { return CHUNK_BYTES + size_t(columns) * sizeof(Sums); }

void learn_formats(const ggml::TypeTraits* (*traits_of)(Type)) {
  IQ2_XXS::learn(traits_of(Type::IQ2_XXS)->to_float);
  IQ2_XS::learn(traits_of(Type::IQ2_XS)->to_float);
  IQ2_S::learn(traits_of(Type::IQ2_S)->to_float);
  IQ3_XXS::learn(traits_of(Type::IQ3_XXS)->to_float);
  IQ3_S::learn(traits_of(Type::IQ3_S)->to_float);
}

}  // namespace kernels
