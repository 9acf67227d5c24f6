/* Undoes the compression of an array. What the array means is the kernels' business alone. */
#include "expand.h"

#include "bytes.h"

static inline void expand(qc_compressed from, uint8_t *to, size_t size) {
  const uint8_t *palette = from.palette;
  uint32_t index_mask = (1u << from.bits) - 1, gap_mask = (1u << from.gap_bits) - 1;
  const uint8_t *end = to + from.count * size;
  for (uint64_t bit = 0; to < end; to += size) {
    uint32_t entry; /* It may straddle four bytes, so the stream ends with three spare ones. */
    qc_copy(&entry, from.stream + bit / 8, sizeof entry);
    entry >>= bit % 8;
    bit += from.lengths ? from.lengths[entry & index_mask] : from.bits + from.gap_bits;
    for (uint32_t gap = entry >> from.bits & gap_mask; gap; gap--, to += size)
      qc_copy(to, palette + from.common * size, size);
    qc_copy(to, palette + (entry & index_mask) * size, size);
  }
}

/* With a constant size, each copy is one instruction. */
void qc_expand(const qc_compressed *from, void *to) {
  if (from->element_bytes == 1) expand(*from, to, 1);
  else if (from->element_bytes == 2) expand(*from, to, 2);
  else expand(*from, to, 4);
}
