// Products of small matrices of `Element`, a half type, by a whole warp.
//
// A lane's `line` is lane / 4 and its `quarter` is lane % 4. Of the 16 x 8 sums it holds columns 2 * quarter
// and the next, in rows `line` and `line` + 8. It gives four of the 16 terms of each: for those two rows on
// the left, and for column `line` on the right. Which four doesn't matter, so each lane loads neighbours.

// Two elements in each.
template <int kCount>
using Pairs = Pack<unsigned, kCount>;

template <int kCount>
Pairs<kCount> load_pairs(const Element* first) {
  return *reinterpret_cast<const Pairs<kCount>*>(first);
}

inline void round_to(Float16& target, float x) { target = ToFloat16(x); }
inline void round_to(BFloat16& target, float x) { target = ToBFloat16(x); }

inline Element rounded(float x) {
  Element result;
  round_to(result, x);
  return result;
}

inline unsigned pair_of(float low, float high) {
  return rounded(low).bits | unsigned(rounded(high).bits) << 16;
}

inline void multiply_add(float (&sums)[4], const unsigned* upper, const unsigned* lower,
                         const unsigned* right) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." PTX_ELEMENT "." PTX_ELEMENT
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(upper[0]), "r"(lower[0]), "r"(upper[1]), "r"(lower[1]), "r"(right[0]), "r"(right[1]));
}

// The same for 32 terms, of which each lane has eight.
inline void multiply_add(float (&sums)[4], const Pairs<4>& upper, const Pairs<4>& lower,
                         const Pairs<4>& right) {
  multiply_add(sums, upper.at, lower.at, right.at);
  multiply_add(sums, upper.at + 2, lower.at + 2, right.at + 2);
}
