#pragma once

#include <span>
#include <vector>

#include "kernels/cpu/operands.h"

namespace troupe::kernels::cpu {

// Runs linear layers and the head, with their adapters' changes.
class LinearRunner {
 public:
  void run(const Step& step, const Linear& linear, std::span<const AdapterRows> adapters, Rows in, Rows out);
  // Row i of `out` comes from row sources[i] of `in`, or from row i if there are no sources.
  void run_experts(const Step& step, const Linear& linear, std::span<const ExpertRows> experts,
                   std::span<const AdapterRows> adapters, std::span<const int> sources, Rows in, Rows out);
  // An adapter's rows are as wide as its vocabulary, and may have replaced rows.
  void run_head(const Step& step, const Linear& head, std::span<const AdapterRows> adapters, Rows in,
                Rows out);

 private:
  // What one adapter changes in one part, for a few rows.
  struct Update {
    const PackView* pack;
    const SiteChange* change;
    TileIndex down;
    TileIndex up;
    int outputs;
    Operands in;
    Rows out;       // from the part's first output
    size_t shrunk;  // where scale * down * in lies in shrunk_

    bool shrinks_as(const Update& other) const {
      return in.data == other.in.data && down == other.down && change->rank == other.change->rank &&
             change->scale == other.change->scale;
    }
  };

  // Some ranks, replaced rows or outputs of an update.
  struct Piece {
    int update;
    int first;
  };

  // One task of the base product.
  struct Panel {
    size_t strip;  // in the matrix
    int strips;
    int column;
    int row;
    int rows;
  };

  // Forgets the last call's updates, and returns the rows as the products read them.
  Operands begin(const Step& step, const Linear& linear, Rows in, std::span<const int> sources = {});
  Operands own_operands(const Step& step, const StripMatrix& weight, std::span<const ExpertRows> experts,
                        std::span<const int> sources, Rows in);
  void add_updates(const AdapterRows& adapter, int site, int outputs, Operands in, Rows out);
  Rows shrunk(const Update& update);

  void multiply_and_shrink(const Step& step, const Linear& linear, std::span<const ExpertRows> experts,
                           Operands in, Rows out);
  void replace_rows(const Step& step, const Linear& head);
  void expand(const Step& step);

  // Kept between calls to save allocating them.
  std::vector<Update> updates_;
  std::vector<Panel> panels_;
  std::vector<Piece> shrinks_;
  std::vector<Piece> replacements_;
  std::vector<Piece> expansions_;
  Scratch rounded_;
  Scratch own_operands_;
  std::vector<float> shrunk_;
  size_t shrunk_size_ = 0;
  size_t expansion_work_ = 0;
};

}  // namespace troupe::kernels::cpu
