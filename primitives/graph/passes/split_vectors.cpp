#include "graph/passes/split_vectors.hpp"

#include <algorithm>

#include "cortado/optimizer.hpp"
#include "graph/fusion/matching.hpp"
#include "plan/operation.hpp"

namespace cortado {
namespace {

// Neighbours share a piece, and so a launch, up to this many elements or this part of the vector.
constexpr int64_t kSharedPiece = 1 << 20;
constexpr int64_t kFewestPieces = 10;
// Elements. A piece that starts at a multiple of this keeps every view's alignment.
constexpr int64_t kPieceAlignment = 8;

struct Piece {
  int64_t first;
  int64_t end;
  Nodes users;

  Tensor of(const Tensor& vector) const {
    return vector ? vector.slice(0, first, end - first) : vector;
  }
};

// Covers what nodes other than `owner` use of the vector, and the `parts` given, and cuts through
// none of them. Empty if the vector must stay whole.
std::vector<Piece> find_pieces(const Program& program, const Tensor& vector, const Node& owner,
                               std::vector<Piece> parts) {
  if (!program.is_private(vector) || vector.rank() != 1 || vector.offset != 0 ||
      !vector.is_packed()) {
    return {};
  }
  for (const Nodes& users : {program.readers(vector), program.writers(vector)}) {
    for (Node* user : users) {
      for (const auto& [name, view, access] : user->operands) {
        if (user == &owner || view.buffer != vector.buffer) continue;
        const int64_t end = view.offset + view.extent();
        // A Call's function knows the vector by its old name.
        if (user->as<Call>() != nullptr || view.type != vector.type || end > vector.count())
          return {};
        parts.push_back({view.offset / kPieceAlignment * kPieceAlignment, end, {user}});
      }
    }
  }
  std::ranges::sort(parts, {}, [](const Piece& part) { return std::pair(part.first, -part.end); });
  const int64_t most = std::max(kSharedPiece, vector.count() / kFewestPieces);
  std::vector<Piece> pieces;
  for (const Piece& part : parts) {
    if (pieces.empty() ||
        (part.first >= pieces.back().end && part.end - pieces.back().first > most)) {
      pieces.push_back({part.first, part.end});
    }
    Piece& piece = pieces.back();
    piece.end = std::max(piece.end, part.end);
    piece.users.insert(piece.users.end(), part.users.begin(), part.users.end());
  }
  if (pieces.size() == 1) pieces.clear();
  return pieces;
}

// Points the piece's users to a new buffer, and returns that.
Tensor move_out(Program& program, const Tensor& vector, const Piece& piece) {
  Tensor own = Tensor::like(piece.of(vector));
  const auto moved = [&](Tensor view, Access /*access*/) {
    if (view.buffer == vector.buffer && view.offset >= piece.first && view.offset < piece.end) {
      view.buffer = own.buffer;
      view.offset -= piece.first;
    }
    return view;
  };
  for (Node* user : piece.users) program.edit(*user, map_operands(user->problem, moved));
  return own;
}

// The tensor that the node only converts or copies, or an absent one.
Tensor converted_by(const Node& node) {
  const Assignment* assignment = single_assignment(&node);
  if (assignment == nullptr || leaf(assignment->formula).sizes != assignment->y.sizes) return {};
  return leaf(assignment->formula);
}

void split_conversion(Program& program, Node& node) {
  const Tensor source = converted_by(node);
  const Tensor vector = source ? single_assignment(&node)->y : Tensor{};
  if (program.writer(vector) != &node) return;
  const std::vector<Piece> pieces = find_pieces(program, vector, node, {});
  for (const Piece& piece : pieces) {
    Node part = node_for(node, assign(move_out(program, vector, piece), piece.of(source)));
    const Nodes nodes = program.nodes();
    const auto stop = std::ranges::find_if(nodes, [&](const Node* next) {
      return next->position > node.position && (next->part != part.part || conflict(part, *next));
    });
    program.insert(stop == nodes.end() ? nullptr : *stop, std::move(part));
  }
  if (!pieces.empty()) program.erase(node);
}

// How far up from `latest` an update can move: the node that it can go before. It also waits for
// the readers of a conversion of its weights, so that the conversion can be dropped and made again
// for them.
const Node* earliest_place(const Program& program, const Node& update, const Node& latest) {
  const Nodes nodes = program.nodes();
  int64_t follows = -1;
  for (const Node* earlier : nodes) {
    if (earlier == &latest) break;
    if (earlier->part == update.part && !conflict(*earlier, update)) continue;
    follows = std::max(follows, earlier->position);
    if (!converted_by(*earlier)) continue;
    for (const Node* reader : program.readers(single_assignment(earlier)->y)) {
      if (reader->position < latest.position) follows = std::max(follows, reader->position);
    }
  }
  return *std::ranges::upper_bound(nodes, follows, {}, &Node::position);
}

void split_update(Program& program, Node& node) {
  const Update whole = *node.as<Update>();
  std::vector<Piece> segments;
  for (const UpdateSegment& segment : whole.segments) {
    if (segment.count > 0) segments.push_back({segment.offset, segment.offset + segment.count});
  }
  const std::vector<Piece> pieces = find_pieces(program, whole.gradients, node, segments);
  for (const Piece& piece : pieces) {
    Update update = whole;
    update.gradients = move_out(program, whole.gradients, piece);
    for (Tensor* vector : {&update.weights, &update.history, &update.history2, &update.rounded}) {
      *vector = piece.of(*vector);
    }
    std::erase_if(update.segments, [&](const UpdateSegment& segment) {
      return segment.offset < piece.first || segment.offset >= piece.end;
    });
    for (UpdateSegment& segment : update.segments) segment.offset -= piece.first;
    Node part = node_for(node, update);
    const Node* next = earliest_place(program, part, node);
    program.insert(next, std::move(part));
  }
  if (!pieces.empty()) program.erase(node);
}

}  // namespace

void split_vectors(Program& program) {
  for (Node* node : program.nodes()) split_conversion(program, *node);
  for (Node* node : program.nodes()) {
    if (node->as<Update>() != nullptr) split_update(program, *node);
  }
}

}  // namespace cortado
