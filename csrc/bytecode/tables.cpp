#include "bytecode/tables.h"

#include <algorithm>

namespace torchtrace {
namespace {

// Both tables write numbers six bits to a byte: the line table lowest first, the exception table highest
// first.
constexpr int kDigitBits = 6;
constexpr int kDigitMask = 63;
constexpr int kMoreDigits = 64;
constexpr int kEntryStart = 128;

// code.replace() accepts any bytes as a table. Numbers are cut down so that the sum of two can't overflow.
constexpr int kNumberBits = 30;
constexpr int kLargestNumber = (1 << kNumberBits) - 1;

// The forms of a line table entry. Those under kOneLine are the short form.
constexpr int kOneLine = 10;
constexpr int kNoColumns = 13;
constexpr int kLongForm = 14;
constexpr int kNoPosition = 15;
constexpr int kLongestEntry = 8;

class Reader {
 public:
  explicit Reader(std::string_view bytes) : bytes_(bytes) {}

  bool done() const { return next_ >= bytes_.size(); }
  int byte() { return done() ? 0 : static_cast<unsigned char>(bytes_[next_++]); }

  int lowest_first() {
    int number = 0;
    for (int shift = 0, digit = kMoreDigits; (digit & kMoreDigits) != 0; shift += kDigitBits) {
      digit = byte();
      if (shift < kNumberBits) number |= (digit & kDigitMask) << shift;
    }
    return number;
  }

  int signed_lowest_first() {
    const int folded = lowest_first();
    return (folded & 1) != 0 ? -(folded >> 1) : folded >> 1;
  }

  int highest_first() {
    int number = 0;
    for (int digit = kMoreDigits; (digit & kMoreDigits) != 0;) {
      digit = byte();
      number = (number << kDigitBits | (digit & kDigitMask)) & kLargestNumber;
    }
    return number;
  }

 private:
  std::string_view bytes_;
  std::size_t next_ = 0;
};

void put_byte(std::string& table, int byte) { table.push_back(static_cast<char>(byte)); }

void put_lowest_first(std::string& table, int number) {
  for (; number > kDigitMask; number >>= kDigitBits) put_byte(table, (number & kDigitMask) | kMoreDigits);
  put_byte(table, number);
}

void put_highest_first(std::string& table, int number, int last_flags = 0) {
  if (number > kDigitMask) put_highest_first(table, number >> kDigitBits, kMoreDigits);
  put_byte(table, (number & kDigitMask) | last_flags);
}

void advance(int& line, int step) {
  line = std::clamp(std::min(line, kLargestNumber) + step, -kLargestNumber, kLargestNumber);
}

// Each entry gives its line relative to `line`, the last one known.
Position read_position(Reader& reader, int form, int& line) {
  if (form == kNoPosition) return {};
  if (form >= kNoColumns) {
    advance(line, reader.signed_lowest_first());
    if (form == kNoColumns) return {line, line};
    return {line, line + reader.lowest_first(), reader.lowest_first() - 1, reader.lowest_first() - 1};
  }
  if (form >= kOneLine) {
    advance(line, form - kOneLine);
    return {line, line, reader.byte(), reader.byte()};
  }
  const int columns = reader.byte();
  const int column = form << 3 | columns >> 4;
  return {line, line, column, column + (columns & 15)};
}

void put_position(std::string& table, const Position& position, int length, int& line) {
  const int form = position.line < 0 ? kNoPosition : kLongForm;
  put_byte(table, kEntryStart | form << 3 | (length - 1));
  if (form == kNoPosition) return;
  const int step = position.line - std::exchange(line, position.line);
  put_lowest_first(table, step < 0 ? -step << 1 | 1 : step << 1);
  put_lowest_first(table, std::max(position.end_line - position.line, 0));
  put_lowest_first(table, std::max(position.column + 1, 0));
  put_lowest_first(table, std::max(position.end_column + 1, 0));
}

}  // namespace

std::vector<Run<Position>> read_line_table(std::string_view table, int first_line) {
  std::vector<Run<Position>> runs;
  int line = first_line;
  int start = 0;
  for (Reader reader(table); !reader.done(); start = runs.back().end) {
    const int head = reader.byte();
    runs.push_back({start, start + (head & 7) + 1, read_position(reader, head >> 3 & 15, line)});
  }
  return runs;
}

std::string write_line_table(std::span<const Run<Position>> runs, int first_line) {
  std::string table;
  int line = first_line;
  for (const auto& [start, end, position] : runs) {
    for (int left = end - start; left > 0; left -= kLongestEntry) {
      put_position(table, position, std::min(left, kLongestEntry), line);
    }
  }
  return table;
}

std::vector<Run<Handler>> read_exception_table(std::string_view table) {
  std::vector<Run<Handler>> runs;
  for (Reader reader(table); !reader.done();) {
    const int start = reader.highest_first();
    const int length = reader.highest_first();
    const int target = reader.highest_first();
    const int depth_and_lasti = reader.highest_first();
    runs.push_back({start, start + length, {target, depth_and_lasti >> 1, (depth_and_lasti & 1) != 0}});
  }
  return runs;
}

std::string write_exception_table(std::span<const Run<Handler>> runs) {
  std::string table;
  for (const auto& [start, end, handler] : runs) {
    const std::size_t entry = table.size();
    put_highest_first(table, start);
    put_highest_first(table, end - start);
    put_highest_first(table, handler.target);
    put_highest_first(table, handler.depth << 1 | (handler.pushes_lasti ? 1 : 0));
    table[entry] = static_cast<char>(table[entry] | kEntryStart);
  }
  return table;
}

}  // namespace torchtrace
