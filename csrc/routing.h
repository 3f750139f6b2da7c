// A pass's rows, grouped by the experts that they chose.
#pragma once

#include <vector>

#include "matrix.h"

namespace forerun {

// Each choice of an expert by a row has a place. An expert's places follow each other.
struct Routing {
  struct Expert {
    int index;
    int first_place, rows;
  };

  struct Choice {
    int place;
    float weight;
  };

  std::vector<Expert> experts;    // those that any row chose, in order
  std::vector<int> row_at;        // by place
  std::vector<Choice> choices;    // row by row, and within a row in the order of the experts
  std::vector<int> first_choice;  // by row, with one more for the end

  // A row has a weight for each expert, or kNotChosen.
  void group(Rows weights, int rows, int count) {
    next_.assign(count, 0);
    choices.clear();
    first_choice.assign(1, 0);
    for (int row = 0; row < rows; ++row) {
      for (int expert = 0; expert < count; ++expert) {
        if (weights[row][expert] == kNotChosen) continue;
        choices.push_back({expert, weights[row][expert]});  // until the places are known
        ++next_[expert];
      }
      first_choice.push_back(int(choices.size()));
    }
    experts.clear();
    for (int expert = 0, place = 0; expert < count; ++expert) {
      if (!next_[expert]) continue;
      experts.push_back({expert, place, next_[expert]});
      next_[expert] = place;
      place += experts.back().rows;
    }
    row_at.resize(choices.size());
    for (int row = 0; row < rows; ++row) {
      for (int i = first_choice[row]; i < first_choice[row + 1]; ++i) {
        row_at[choices[i].place = next_[choices[i].place]++] = row;
      }
    }
  }

 private:
  std::vector<int> next_;  // each expert's number of rows, and then its next free place
};

}  // namespace forerun
