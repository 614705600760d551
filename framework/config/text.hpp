// Protobuf's text format as a tree that remembers its lines. Reading a config is three steps: parse
// (here), expand variables and blocks (expand.hpp), and fill the schema's messages (here again).
#pragma once

#include <string>
#include <vector>

namespace google::protobuf {
class Message;
}

namespace cortado::framework {

// One `name: value` or `name { ... }`. A list becomes an entry for each of its items.
struct Entry {
  enum class Kind {
    word,       // a number, a boolean or an enum value
    string,     // unescaped
    reference,  // `$value`
    message,
  };

  std::string name;
  std::string origin;  // "file:line"
  Kind kind = Kind::word;
  std::string value;
  std::vector<Entry> children;

  // One pair of quotes of a string, as it was written.
  struct Piece {
    std::string origin;
    int column = 0;  // of its first character
    std::string text;
  };
  std::vector<Piece> pieces;
};

constexpr int kMaxConfigDepth = 64;

std::vector<Entry> parse_entries(const std::string& text, const std::string& file);
// Text that parses to the same entries.
std::string entries_text(const std::vector<Entry>& entries);

// Throws with the line of any field that the schema lacks or that has the wrong kind of value.
// Nested messages that have an `origin` field get theirs.
void fill_message(const std::vector<Entry>& entries, google::protobuf::Message& message);
// For text that a program wrote, and that may be long: protobuf's own parser, kept quiet.
bool parse_message(const std::string& text, google::protobuf::Message& message);

}  // namespace cortado::framework
