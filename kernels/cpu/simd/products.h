// Part of all.h: products of many rows and several strips.

// Rows pass over the columns in groups. The last two groups share their rows evenly, since a lone row has too
// few independent sums to keep the processor busy.
template <class Unit>
HWY_INLINE int next_group_rows(int rows_left) {
  if (rows_left <= Unit::kGroupRows) return rows_left;
  return Unit::kReadsRegisters && rows_left < 2 * Unit::kGroupRows ? (rows_left + 1) / 2 : Unit::kGroupRows;
}

HWY_INLINE Rows part_of(const Rows& all, int first, int rows) {
  return all.data ? all.slice(first, rows) : Rows{};
}

// The columns stay in the core's cache while the groups pass. Each group fetches its share of the weights to
// come, so that memory is busy all the while.
template <class Unit, class Layout>
HWY_INLINE void multiply_groups(const Operands& in, const Layout& columns, const Rows& start, const Rows& out,
                                Lookahead ahead = {}) {
  const int groups = (in.count + Unit::kGroupRows - 1) / Unit::kGroupRows;
  ahead.step = (ahead.step + groups - 1) / groups;
  for (int first = 0, rows = 0; first < in.count; first += rows) {
    rows = next_group_rows<Unit>(in.count - first);
    ahead.next_group = Layout::kLooksAhead && first + rows < in.count;
    Unit::multiply(in.slice(first, rows), columns, part_of(start, first, rows), out.slice(first, rows),
                   ahead);
    ahead.weights += ahead.step * (columns.terms / kTileRanks);
  }
}

template <class Unit>
void multiply(const Product& product) {
  const WeightColumns<Bf16> columns{reinterpret_cast<const Bf16*>(product.weights),
                                    product.strip_bytes / sizeof(Bf16), product.strips, product.inputs};
  const bool streams = !product.next || product.in.count <= Unit::kOnePassRows;
  multiply_groups<Unit>(
      product.in, columns, product.start, product.out,
      {streams ? product.weights + kStreamingDistance : product.next, product.strip_bytes, kTileBytes});
}
