"""The types that a checkpoint can be converted to, each with about the bits that a weight takes."""

# What llama.cpp's quantiser makes without an importance matrix.
QUANTISED_TYPES = {"Q2_K": 3.2, "Q3_K_S": 3.7, "Q3_K_M": 4.0, "Q3_K_L": 4.3, "IQ4_XS": 4.5}
QUANTISED_TYPES |= {"IQ4_NL": 4.7, "Q4_0": 4.7, "Q4_K_S": 4.7, "Q4_K_M": 4.9, "Q4_1": 5.1}
QUANTISED_TYPES |= {"Q5_0": 5.6, "Q5_K_S": 5.6, "Q5_K_M": 5.7, "Q5_1": 6.1, "Q6_K": 6.6}
# A conversion's file is named after its type.
WEIGHT_TYPES = {"Q8_0": 8.5, "F16": 16, "BF16": 16, "F32": 32} | QUANTISED_TYPES
