// Guesses a trace's next tokens from n-gram counts, with no language model.
//
// Each of several contexts of a position, such as its last 1, 2 or 11 tokens, offers the tokens that have followed it.
// A small logistic model weighs that evidence into a probability for each candidate. It learns from every token that
// is really drawn, so its probabilities follow the measured rate of acceptance.
#pragma once

#include <cstring>

#include "ngrams.h"

namespace thermo {

constexpr int kMaxDrafts = 7;

// The weights of the evidence. They hold no tokens, so all of an engine's requests share them.
class Drafter {
 public:
  // Before anything is measured, a token counts for more the oftener it has followed a context, and the fewer others.
  Drafter() {
    for (int context = 0; context < kContexts; ++context) {
      for (int count = 1; count < kLevels; ++count) {
        for (int others = 0; others < kLevels; ++others) {
          const float weight = (context < kGapless ? 1.0f : 0.5f) * (0.4f + 0.3f * count) / (1 + 0.5f * others);
          weights_.counts[context][count][others] = weight;
        }
      }
    }
    std::fill(std::begin(weights_.none), std::end(weights_.none), 2.0f);
  }

  // Counts the tokens [begin, end) of one trace, and first learns from how well each would have been guessed.
  void learn(Ngrams& ngrams, int trace, const int32_t* tokens, int64_t begin, int64_t end) {
    for (int64_t position = begin; position < end; ++position) {
      const Hashes hashes = hash_contexts(ngrams, trace, tokens, position);
      weigh(ngrams, trace, hashes);
      for (int i = 0; i < candidate_count_; ++i) {
        Candidate& candidate = candidates_[i];
        candidate.error = (candidate.token == tokens[position]) - candidate.chance;
        *none_ -= kLearningRate * candidate.error;
      }
      for (int i = 0; i < evidence_count_; ++i) *evidence_[i].weight += kLearningRate * evidence_[i].candidate->error;
      ngrams.add(hashes, tokens[position], trace);
    }
  }

  // Writes up to `limit` drafts after the first `length` tokens. `chances` gets the probability that each stands, with
  // all before it. The chain ends where that falls below `floor`.
  void propose(const Ngrams& ngrams, int trace, int32_t* tokens, int64_t length, int64_t limit, float floor,
               float* chances) {
    float chance = 1;
    for (int64_t draft = 0; draft < limit; ++draft) {
      weigh(ngrams, trace, hash_contexts(ngrams, trace, tokens, length + draft));
      const Candidate* best = std::max_element(candidates_, candidates_ + candidate_count_,
                                               [](const auto& a, const auto& b) { return a.chance < b.chance; });
      if (!candidate_count_ || (chance *= best->chance) < floor) return;
      tokens[length + draft] = best->token;
      chances[draft] = chance;
    }
  }

 private:
  static constexpr int kContexts = 8, kGapless = 5, kLevels = 8, kPatternBits = 13;
  static constexpr int kMaxCandidates = kContexts * Continuations::kPlaces;
  static constexpr float kLearningRate = 0.015f;
  using Hashes = std::array<uint32_t, kContexts>;

  struct Candidate {
    int32_t token;
    uint32_t contexts;  // A bit for each context that it has followed.
    float chance, error;
  };
  struct Evidence {
    Candidate* candidate;
    float* weight;
  };
  // A candidate's score is the sum of one weight for each piece of evidence. Ages are in doublings of tokens.
  struct Weights {
    float counts[kContexts][kLevels][kLevels];  // How often it followed a context, and how often others did.
    float latest[kContexts][33][2];             // It followed a context last: how long ago, and in this trace or not.
    float recency[kGapless][33];                // Its longest context, and how long ago the token was seen anywhere.
    float pattern[1 << kPatternBits];           // Which contexts it followed, among those that have occurred. Hashed.
    float none[kContexts + 1];                  // The score of "none of these", by how many contexts have occurred.
  };

  // Also starts to fetch the contexts' entries, so that the cache misses overlap.
  static Hashes hash_contexts(const Ngrams& ngrams, int trace, const int32_t* tokens, int64_t position) {
    const auto with = [=](uint64_t hash, auto... backs) {
      const auto token = [=](int back) {
        constexpr int32_t kBeforeStart = -1;
        return static_cast<uint32_t>(back > position ? kBeforeStart : tokens[position - back]);
      };
      ((hash = ((hash << 26 | hash >> 38) + token(backs)) * 0x9E3779B97F4A7C15), ...);
      return hash;
    };
    const uint64_t one = with(1, 1), two = with(one, 2), three = with(two, 3), five = with(three, 4, 5);
    // The two with a gap find the way back into a repeated phrase after one token of it has changed. The last is the
    // trace's own: it may use other names and numbers than its siblings.
    const uint64_t contexts[] = {
        one, two, three, five, with(five, 6, 7, 8, 9, 10, 11), with(2, 2, 3), with(3, 1, 3, 4), with(4 + trace, 1, 2)};
    Hashes hashes;
    for (int i = 0; i < kContexts; ++i) ngrams.prefetch(hashes[i] = contexts[i] >> 32 | 1);
    return hashes;
  }

  // Fills the candidates and their evidence. Their chances are a softmax over them and "none of these".
  void weigh(const Ngrams& ngrams, int trace, const Hashes& hashes) {
    int candidates = 0;
    Evidence* evidence = evidence_;
    const auto add = [&](Candidate& candidate, float& weight) {
      candidate.chance += weight;
      *evidence++ = {&candidate, &weight};
    };
    uint32_t occurred = 0;
    for (int context = 0; context < kContexts; ++context) {
      const Continuations& entry = ngrams.find(hashes[context]);
      if (!entry.total) continue;
      occurred |= 1 << context;
      for (int place = 0; place < Continuations::kPlaces && entry.counts[place]; ++place) {
        uint8_t& number = candidate_of_[bin_of(entry.tokens[place])];  // From 1, or 0 if it is not yet a candidate.
        candidates_[candidates] = {entry.tokens[place], 0, 0, 0};
        candidates += !number;
        number += !number * candidates;
        Candidate& candidate = candidates_[number - 1];
        candidate.contexts |= 1 << context;
        add(candidate, weights_.counts[context][kLevelOf[entry.counts[place]]]
                                      [kLevelOf[uint8_t(entry.total - entry.counts[place])]]);
      }
      Candidate& latest = candidates_[candidate_of_[bin_of(entry.tokens[entry.latest_place])] - 1];
      add(latest,
          weights_.latest[context][bits(ngrams.time - entry.latest_time)][entry.latest_trace == uint16_t(trace)]);
    }

    none_ = &weights_.none[__builtin_popcount(occurred)];
    float total = 1;
    for (Candidate* candidate = candidates_; candidate < candidates_ + candidates; ++candidate) {
      const int bin = bin_of(candidate->token), longest = bits(candidate->contexts % (1 << kGapless) >> 1);
      candidate_of_[bin] = 0;
      add(*candidate, weights_.recency[longest][bits(ngrams.time - ngrams.last_seen[bin])]);
      add(*candidate,
          weights_.pattern[(occurred << kContexts | candidate->contexts) * 0x9E3779B1 >> (32 - kPatternBits)]);
      total += candidate->chance = rough_exp(candidate->chance - *none_);
    }
    for (int i = 0; i < candidates; ++i) candidates_[i].chance /= total;
    candidate_count_ = candidates, evidence_count_ = evidence - evidence_;
  }

  static int bits(uint32_t number) { return 63 - __builtin_clzll(2 * uint64_t{number} + 1); }

  // Within 4%, by writing a float's exponent field directly. The weights are learned through the same function.
  static float rough_exp(float x) {
    const int32_t word = 12102203 * std::min(std::max(x, -30.0f), 30.0f) + 1064866805;
    float y;
    std::memcpy(&y, &word, sizeof y);
    return y;
  }

  // Counts on a scale that is exact up to 3, and about doubles from there.
  static constexpr auto kLevelOf = [] {
    std::array<uint8_t, 256> levels{};
    for (int n = 0; n < 256; ++n) levels[n] = n < 4 ? n : n < 7 ? 4 : n < 15 ? 5 : n < 40 ? 6 : 7;
    return levels;
  }();

  Weights weights_{};
  // What `weigh` leaves for its caller, and its own table.
  Candidate candidates_[kMaxCandidates + 1];
  Evidence evidence_[3 * kMaxCandidates + kContexts];
  int candidate_count_ = 0, evidence_count_ = 0;
  float* none_ = nullptr;
  std::array<uint8_t, kTokenBins> candidate_of_{};
};

}  // namespace thermo
