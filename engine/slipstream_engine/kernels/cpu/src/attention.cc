// Attention takes as long to compile as all the rest, so it is a unit of its own.

#include "attention.h"

namespace slipstream {

void Attend(const AttentionArgs& args, bool float32_cache, ThreadPool& pool) {
  if (float32_cache) {
    Attention<float>(args).Run(pool);
  } else if (args.scales) {
    Attention<int8_t>(args).Run(pool);
  } else {
    Attention<Bfloat16>(args).Run(pool);
  }
}

}  // namespace slipstream
