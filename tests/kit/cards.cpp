// Virtual graphics cards: a ggml backend whose devices have their own, limited memory, and compute
// on the CPU. llama.cpp places layers, splits graphs and copies tensors for them as it does for
// CUDA. cards.py builds this, and describes its settings.

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <filesystem>
#include <fstream>
#include <future>
#include <random>
#include <sstream>
#include <vector>

#include "ggml-backend-impl.h"
#include "ggml-impl.h"

namespace {

const char* setting(const char* name, const char* otherwise = "") {
  const char* value = getenv(name);
  return value ? value : otherwise;
}

const bool instant = *setting("CARDS_INSTANT");

// One process's use of one card. It is a mapped file, CARDS_DIR/PID.CARD, so that others see it.
struct Account {
  uint64_t used, peak, refused, uploaded, downloaded, graphs, attentions, weights;
};

struct Card {
  int index;
  size_t total;
  std::string name = "CARD" + std::to_string(index);
  Account* own = nullptr;
  ggml_backend_device device{};
  ggml_backend_buffer_type memory{};

  Account& account() {
    if (!own) {
      auto path = std::filesystem::path(setting("CARDS_DIR")) / std::to_string(getpid());
      int file = open(path.replace_extension(std::to_string(index)).c_str(),
                      O_RDWR | O_CREAT | O_TRUNC, 0600);
      GGML_ASSERT(file >= 0 && ftruncate(file, sizeof(Account)) == 0);
      own = static_cast<Account*>(
          mmap(nullptr, sizeof(Account), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
      close(file);
    }
    return *own;
  }

  size_t free() const {
    size_t taken = 0;
    for (const auto& entry : std::filesystem::directory_iterator(setting("CARDS_DIR"))) {
      uint64_t used = 0;
      bool this_card = entry.path().extension() == "." + std::to_string(index);
      if (this_card && kill(std::stoi(entry.path().stem()), 0) == 0) {
        std::ifstream(entry.path()).read(reinterpret_cast<char*>(&used), sizeof used);
      }
      taken += used;
    }
    return total - std::min(total, taken);
  }
};

std::deque<Card> cards;

// A card's addresses have this bit, so host code that reads one crashes, as on a real card.
constexpr uintptr_t FOREIGN = uintptr_t{1} << 60;
char* flip(const void* address) {
  return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(address) ^ FOREIGN);
}

Card& card(ggml_backend_dev_t device) { return *static_cast<Card*>(device->context); }
Account& account(ggml_backend_buffer_t buffer) { return card(buffer->buft->device).account(); }
ggml_backend_dev_t cpu() { return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU); }

// Logits as peaked as a real model's, for a card that computes nothing.
void invent_logits(float* out, size_t count) {
  static std::mt19937 random;
  static const auto pool = [] {
    std::vector<float> values(1 << 20);
    for (auto& value : values) value = std::normal_distribution<float>(0, 5)(random);
    return values;
  }();
  for (size_t done = 0, half = pool.size() / 2; done < count; done += half) {
    memcpy(out + done, &pool[random() % half], std::min(half, count - done) * sizeof(float));
  }
}

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t memory, size_t size) {
  Card& owner = card(memory->device);
  Account& use = owner.account();
  size_t hidden = std::stoul(setting("CARDS_HIDDEN", "0")) << 20;
  if (size + hidden > owner.free()) {
    use.refused++;
    GGML_LOG_ERROR("allocating %zu MiB on %s: out of memory\n", size >> 20, owner.name.c_str());
    return nullptr;
  }
  use.peak = std::max(use.peak, use.used += size);
  ggml_backend_buffer_i calls{};
  calls.get_base = [](auto buffer) -> void* { return flip(buffer->context); };
  calls.free_buffer = [](auto buffer) {
    account(buffer).used -= buffer->size;
    munmap(buffer->context, buffer->size);
  };
  calls.clear = [](auto buffer, uint8_t value) {
    if (!instant) memset(buffer->context, value, buffer->size);
  };
  calls.memset_tensor = [](auto, auto tensor, uint8_t value, size_t offset, size_t size) {
    if (!instant) memset(flip(tensor->data) + offset, value, size);
  };
  calls.set_tensor = [](auto buffer, auto tensor, const void* data, size_t offset, size_t size) {
    bool weights = buffer->usage == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
    (weights ? account(buffer).weights : account(buffer).uploaded) += size;
    if (!instant) memcpy(flip(tensor->data) + offset, data, size);
  };
  calls.get_tensor = [](auto buffer, auto tensor, void* data, size_t offset, size_t size) {
    account(buffer).downloaded += size;
    if (instant && !strcmp(tensor->name, "result_output")) {
      return invent_logits(static_cast<float*>(data), size / sizeof(float));
    }
    memcpy(data, flip(tensor->data) + offset, size);
  };
  calls.cpy_tensor = [](auto buffer, auto from, auto to) {
    if (from->buffer->buft != buffer->buft) return false;
    if (!instant) memcpy(flip(to->data), flip(from->data), ggml_nbytes(from));
    return true;
  };
  int untouched = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  void* pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, untouched, -1, 0);
  return ggml_backend_buffer_init(memory, calls, pages, size);
}

ggml_status compute(ggml_backend_t backend, ggml_cgraph* graph) {
  Account& use = card(backend->device).account();
  use.graphs++;
  for (int n = 0; n < graph->n_nodes; n++) {
    if (graph->nodes[n]->op == GGML_OP_FLASH_ATTN_EXT) use.attentions++;
  }
  if (instant) return GGML_STATUS_SUCCESS;
  std::vector<ggml_tensor*> opened;
  auto open = [&](ggml_tensor* tensor) {
    if (!tensor || !(reinterpret_cast<uintptr_t>(tensor->data) & FOREIGN)) return;
    tensor->data = flip(tensor->data);
    opened.push_back(tensor);
  };
  for (int n = 0; n < graph->n_nodes; n++) {
    open(graph->nodes[n]);
    for (auto* source : graph->nodes[n]->src) open(source);
  }
  auto status = ggml_backend_graph_compute(static_cast<ggml_backend_t>(backend->context), graph);
  for (auto* tensor : opened) tensor->data = flip(tensor->data);
  return status;
}

ggml_backend_t start(ggml_backend_dev_t device, const char*) {
  static ggml_guid guid = {'c', 'a', 'r', 'd', 's'};
  // On a thread of its own, or it would get the kernels that cortexlite gives the host.
  ggml_backend_t inner = std::async(std::launch::async, ggml_backend_dev_init, cpu(), "").get();
  auto set_threads = reinterpret_cast<ggml_backend_set_n_threads_t>(
      ggml_backend_reg_get_proc_address(cpu()->reg, "ggml_backend_set_n_threads"));
  set_threads(inner, std::stoi(setting("CARDS_THREADS", "1")));
  ggml_backend_i calls{};
  calls.get_name = [](auto backend) { return card(backend->device).name.c_str(); };
  calls.graph_compute = compute;
  calls.free = [](auto backend) {
    ggml_backend_free(static_cast<ggml_backend_t>(backend->context));
    delete backend;
  };
  return new ggml_backend{&guid, calls, device, inner};
}

// CUDA's rule: an operation on weights in host memory moves to the card from 32 rows.
bool takes_over(ggml_backend_dev_t, const ggml_tensor* op) {
  switch (op->op) {
    case GGML_OP_GET_ROWS: return false;
    case GGML_OP_MUL_MAT: return op->ne[1] >= 32;
    case GGML_OP_MUL_MAT_ID:
    case GGML_OP_ROPE: return op->ne[2] >= 32;
    default: return ggml_nrows(op) >= 32;
  }
}

bool supports(ggml_backend_dev_t, const ggml_tensor* op) {
  if (op->op == GGML_OP_FLASH_ATTN_EXT && *setting("CARDS_NO_FLASH")) return false;
  return ggml_backend_dev_supports_op(cpu(), op);
}

void describe(Card& each, ggml_backend_reg_t registry) {
  each.memory.device = &each.device;
  each.memory.iface.get_name = [](auto memory) { return card(memory->device).name.c_str(); };
  each.memory.iface.get_alignment = [](auto) -> size_t { return 128; };
  each.memory.iface.alloc_buffer = allocate;
  each.device.reg = registry;
  each.device.context = &each;
  auto& calls = each.device.iface;
  calls.get_name = [](auto device) { return card(device).name.c_str(); };
  calls.get_description = [](auto) { return "virtual card"; };
  calls.get_type = [](auto) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
  calls.get_memory = [](auto device, size_t* free, size_t* total) {
    *free = card(device).free();
    *total = card(device).total;
  };
  calls.get_props = [](auto device, auto props) {
    props->name = ggml_backend_dev_name(device);
    props->description = ggml_backend_dev_description(device);
    props->type = ggml_backend_dev_type(device);
    props->caps.mmap_support = true;
    ggml_backend_dev_memory(device, &props->memory_free, &props->memory_total);
  };
  calls.get_buffer_type = [](auto device) { return &card(device).memory; };
  calls.supports_buft = [](auto device, auto memory) { return memory == &card(device).memory; };
  calls.supports_op = supports;
  calls.offload_op = takes_over;
  calls.init_backend = start;
}

[[maybe_unused]] const bool registered = [] {
  static ggml_backend_reg registry{GGML_BACKEND_API_VERSION, {}, nullptr};
  registry.iface.get_name = [](auto) { return "CARDS"; };
  registry.iface.get_device_count = [](auto) { return cards.size(); };
  registry.iface.get_device = [](auto, size_t index) { return &cards[index].device; };
  std::istringstream sizes(setting("CARDS"));
  for (std::string mib; std::getline(sizes, mib, ',');) {
    cards.push_back({int(cards.size()), std::stoul(mib) << 20});
    describe(cards.back(), &registry);
  }
  ggml_backend_register(&registry);
  return true;
}();

}  // namespace
