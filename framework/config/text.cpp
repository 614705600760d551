#include "framework/config/text.hpp"

#include <google/protobuf/io/tokenizer.h>
#include <google/protobuf/io/zero_copy_stream_impl_lite.h>
#include <google/protobuf/message.h>
#include <google/protobuf/text_format.h>

#include <algorithm>
#include <set>

#include "framework/log.hpp"
#include "framework/spelling.hpp"

namespace cortado::framework {
namespace {

namespace pb = google::protobuf;
using Tokenizer = pb::io::Tokenizer;

constexpr const char* kWindowsPath =
    "a backslash in quotes starts an escape, such as \\t or \\n; write paths with forward slashes";

// The fields that name files.
const std::set<std::string> kPaths = {"file",        "label_source", "mean_file",       "net",
                                      "root_folder", "source",       "snapshot_prefix", "test_net",
                                      "train_net",   "weights"};

struct FirstError : pb::io::ErrorCollector {
  int line = 0;
  std::string text;

  void note(int at, std::string_view message) {
    if (!text.empty()) return;
    line = at + 1;
    text = message;
  }
#if GOOGLE_PROTOBUF_VERSION >= 4022000
  void RecordError(int at, int /*column*/, absl::string_view message) override {
    note(at, message);
  }
#else
  void AddError(int at, int /*column*/, const std::string& message) override { note(at, message); }
#endif
};

class Parser {
 public:
  Parser(const std::string& text, std::string file)
      : file_(std::move(file)),
        input_(text.data(), static_cast<int>(text.size())),
        tokens_(&input_, &error_) {
    tokens_.set_allow_f_after_float(true);
    tokens_.set_comment_style(Tokenizer::SH_COMMENT_STYLE);
    take();
  }

  // The entries of the whole file, or of the message that `parent` opened.
  std::vector<Entry> entries(const Entry* parent, const char* closer, int depth) {
    require(depth <= kMaxConfigDepth, "{}: messages are nested more than {} deep", here(),
            kMaxConfigDepth);
    std::vector<Entry> result;
    while (parent ? !accept(closer) : !is(Tokenizer::TYPE_END)) {
      if (parent && is(Tokenizer::TYPE_END)) {
        fail("{}: \"{}\" is never closed; add a {}", parent->origin, parent->name, closer);
      }
      Entry entry{.origin = here()};
      entry.name = expect(is(Tokenizer::TYPE_IDENTIFIER), "a field's name");
      const bool colon = accept(":");
      if (!accept("[")) {
        result.push_back(value(entry, colon, depth));
      } else if (!accept("]")) {
        do {
          result.push_back(value(entry, colon, depth));
        } while (accept(","));
        expect(tokens_.current().text == "]", "a comma or ]");
      }
      if (!accept(";")) accept(",");
    }
    return result;
  }

 private:
  Entry value(Entry entry, bool colon, int depth) {
    if (const bool brace = accept("{"); brace || accept("<")) {
      entry.kind = Entry::Kind::message;
      entry.children = entries(&entry, brace ? "}" : ">", depth + 1);
    } else if (!colon) {
      expect(false, fmt::format("a colon or {{ after \"{}\"", entry.name));
    } else if (is(Tokenizer::TYPE_STRING)) {
      entry.kind = Entry::Kind::string;
      while (is(Tokenizer::TYPE_STRING)) {
        const Tokenizer::Token& token = tokens_.current();
        entry.pieces.push_back(
            {here(), token.column + 2, token.text.substr(1, token.text.size() - 2)});
        Tokenizer::ParseStringAppend(take(), &entry.value);
      }
    } else if (accept("$")) {
      entry.kind = Entry::Kind::reference;
      const bool braced = accept("{");
      entry.value = expect(is(Tokenizer::TYPE_IDENTIFIER), "a variable's name");
      if (braced) expect(tokens_.current().text == "}", "}");
    } else {
      if (accept("-")) entry.value = "-";
      entry.value += expect(!is(Tokenizer::TYPE_SYMBOL) && !is(Tokenizer::TYPE_END),
                            fmt::format("a value for \"{}\"", entry.name));
    }
    return entry;
  }

  std::string here() { return fmt::format("{}:{}", file_, tokens_.current().line + 1); }
  bool is(Tokenizer::TokenType type) { return tokens_.current().type == type; }

  std::string take() {
    std::string text = tokens_.current().text;
    tokens_.Next();
    require(error_.text.find("non ascii") == std::string::npos,
            "{}:{}: there is a non-ASCII character outside quotes, such as a no-break space or a "
            "curly quote; retype the line",
            file_, error_.line);
    require(error_.text.find("escape sequence") == std::string::npos, "{}:{}: {}", file_,
            error_.line, kWindowsPath);
    require(error_.text.empty(), "{}:{}: {}", file_, error_.line, error_.text);
    return text;
  }
  bool accept(const char* symbol) {
    if (tokens_.current().text != symbol) return false;
    take();
    return true;
  }
  std::string expect(bool found, const std::string& what) {
    if (!found) {
      fail("{}: expected {}, but found {:.60}", here(), what,
           is(Tokenizer::TYPE_END) ? "the end of the file" : tokens_.current().text);
    }
    return take();
  }

  std::string file_;
  FirstError error_;
  pb::io::ArrayInputStream input_;
  Tokenizer tokens_;
};

[[noreturn]] void refuse_field(const Entry& entry, const pb::Descriptor& type) {
  std::vector<std::string> names;
  std::string remedy = "Remove it if it is a fork's and the net does not depend on it";
  for (int i = 0; i < type.field_count(); ++i) {
    const pb::FieldDescriptor& field = *type.field(i);
    names.emplace_back(field.name());
    if (field.message_type() && field.message_type()->FindFieldByName(entry.name)) {
      remedy = fmt::format("It may belong inside {} {{ }}", field.name());
    }
  }
  if (type.name() == "SolverParameter" &&
      (entry.name.starts_with("layer") || entry.name == "name")) {
    fail("{}: this file is a net, where a solver is expected", entry.origin);
  }
  if (type.name() == "NetParameter" && (entry.name == "net" || entry.name == "base_lr")) {
    fail("{}: this file is a solver, where a net is expected", entry.origin);
  }
  fail("{}: {} has no field \"{}\". {}", entry.origin, type.name(), entry.name,
       suggest(entry.name, names, remedy));
}

[[noreturn]] void refuse_value(const Entry& entry, const pb::FieldDescriptor& field) {
  using Type = pb::FieldDescriptor;
  std::string wanted = "a whole number that fits " + std::string(field.type_name());
  switch (field.cpp_type()) {
    case Type::CPPTYPE_MESSAGE: wanted = "fields in { }"; break;
    case Type::CPPTYPE_STRING: wanted = "text in quotes"; break;
    case Type::CPPTYPE_BOOL: wanted = "true or false"; break;
    case Type::CPPTYPE_FLOAT:
    case Type::CPPTYPE_DOUBLE: wanted = "a number"; break;
    case Type::CPPTYPE_ENUM:
      wanted = "one of";
      for (int i = 0; i < field.enum_type()->value_count(); ++i) {
        wanted += fmt::format("{}{}", i > 0 ? ", " : " ", field.enum_type()->value(i)->name());
      }
      break;
    default: break;
  }
  const std::string found = entry.kind == Entry::Kind::message  ? "{ }"
                            : entry.kind == Entry::Kind::string ? '"' + entry.value + '"'
                                                                : entry.value;
  fail("{}: {} takes {}, not {:.60}", entry.origin, entry.name, wanted, found);
}

void fill_field(const Entry& entry, const pb::FieldDescriptor& field, pb::Message& message) {
  const pb::Reflection& reflection = *message.GetReflection();
  if (field.message_type() != nullptr) {
    if (entry.kind != Entry::Kind::message) refuse_value(entry, field);
    pb::Message& child = field.is_repeated() ? *reflection.AddMessage(&message, &field)
                                             : *reflection.MutableMessage(&message, &field);
    fill_message(entry.children, child);
    if (const pb::FieldDescriptor* origin = field.message_type()->FindFieldByName("origin")) {
      child.GetReflection()->SetString(&child, origin, entry.origin);
    }
  } else if (field.cpp_type() == pb::FieldDescriptor::CPPTYPE_STRING) {
    if (entry.kind != Entry::Kind::string) refuse_value(entry, field);
    require(!kPaths.contains(entry.name) ||
                entry.value.find_first_of("\a\b\f\n\r\t\v") == std::string::npos,
            "{}: {} holds a control character: {}", entry.origin, entry.name, kWindowsPath);
    if (field.is_repeated()) {
      reflection.AddString(&message, &field, entry.value);
    } else {
      reflection.SetString(&message, &field, entry.value);
    }
  } else {
    FirstError silenced;
    pb::TextFormat::Parser parser;
    parser.RecordErrorsTo(&silenced);
    if (entry.kind != Entry::Kind::word ||
        !parser.ParseFieldValueFromString(entry.value, &field, &message)) {
      refuse_value(entry, field);
    }
  }
}

std::string quoted(const std::string& text) {
  pb::TextFormat::FastFieldValuePrinter printer;
  struct : pb::TextFormat::BaseTextGenerator {
    std::string text;
    void Print(const char* bytes, size_t size) override { text.append(bytes, size); }
  } sink;
  printer.PrintString(text, &sink);
  return sink.text;
}

}  // namespace

std::vector<Entry> parse_entries(const std::string& text, const std::string& file) {
  return Parser(text, file).entries(nullptr, "", 0);
}

std::string entries_text(const std::vector<Entry>& entries) {
  std::string text;
  for (const Entry& entry : entries) {
    if (!text.empty()) text += entry.kind == Entry::Kind::message ? '\n' : ' ';
    text += entry.name;
    switch (entry.kind) {
      case Entry::Kind::word: text += ": " + entry.value; break;
      case Entry::Kind::reference: text += ": $" + entry.value; break;
      case Entry::Kind::string: text += ": " + quoted(entry.value); break;
      case Entry::Kind::message: text += " { " + entries_text(entry.children) + " }"; break;
    }
  }
  return text;
}

bool parse_message(const std::string& text, pb::Message& message) {
  FirstError silenced;
  pb::TextFormat::Parser parser;
  parser.RecordErrorsTo(&silenced);
  return parser.ParseFromString(text, &message);
}

void fill_message(const std::vector<Entry>& entries, pb::Message& message) {
  const pb::Descriptor& type = *message.GetDescriptor();
  std::set<const pb::FieldDescriptor*> given;
  for (const Entry& entry : entries) {
    const pb::FieldDescriptor* field = type.FindFieldByName(entry.name);
    if (field == nullptr) refuse_field(entry, type);
    require(given.insert(field).second || field->is_repeated(), "{}: {} is given twice; keep one",
            entry.origin, entry.name);
    fill_field(entry, *field, message);
  }
}

}  // namespace cortado::framework
