// Attention on a prefix tree, with its gradient, and on the paged KV cache.
//
// A tile's queries lie across a vector's lanes, so the softmax needs no sum within a vector, and keys and values are
// read where they lie. A tile reads only the keys that one of its tokens sees.
#include <numeric>

#include "kernels.h"

namespace {

constexpr long MOST_TOKENS = 32, CHUNK = 64;  // in a tile, and keys at a time
constexpr float MASKED = -1e30f;

struct Key {
  long place;
  unsigned seen_by;  // a bit for each of the tile's tokens
};

// Some tokens' queries for one key head. Each lane has one head of one token.
struct Tile {
  long lanes, vectors, dim, offsets[COLUMNS];
  Integers bits[VECTORS] = {};

  Tile(const Attention& layer, long head, const long* tokens, long count) : dim(layer.dim) {
    long group = layer.heads / layer.key_heads;
    lanes = count * group, vectors = blocks(lanes, LANES);
    for (long lane = 0; lane < lanes; lane++) {
      offsets[lane] = tokens[lane / group] * layer.heads + head * group + lane % group;
      bits[lane / LANES][lane % LANES] = 1u << lane / group;
    }
  }

  void read(const float* from, Vector* columns) const {
    const float* rows[COLUMNS];
    for (long lane = 0; lane < lanes; lane++) rows[lane] = from + offsets[lane] * dim;
    to_columns(rows, lanes, dim, columns, vectors);
  }

  void write(const Vector* columns, float* to) const {
    float* rows[COLUMNS];
    for (long lane = 0; lane < lanes; lane++) rows[lane] = to + offsets[lane] * dim;
    to_rows(columns, vectors, rows, lanes, dim, false);
  }

  INLINE Vector masked(Vector scores, Key key, long j) const {
    return (bits[j] & int(key.seen_by)) != 0 ? scores : filled(MASKED);
  }
};

// A run of keys, or of their values, for one key head. Its products call `meanwhile` before each tile.
struct Chunk {
  const float* rows[CHUNK];
  long count, dim;

  Chunk(const Attention& layer, const float* all, long head, const Key* keys, long left)
      : count(std::min(CHUNK, left)), dim(layer.dim) {
    for (long key = 0; key < CHUNK; key++) {
      rows[key] = all + (keys[std::min(key, count - 1)].place * layer.key_heads + head) * dim;
    }
  }

  // products[key] = rows[key] . columns
  template <class Meanwhile>
  void times(const Vector* columns, long vectors, Vector* products, Meanwhile meanwhile) const {
    for (long first = 0; first < count; first += ROWS) {
      meanwhile();
      const float* own[ROWS];
      std::copy_n(rows + first, ROWS, own);
      tile(
          vectors, dim, [&](long i, long d) INLINED { return own[i][d]; }, columns, vectors,
          [&](long i, long j, Vector value) INLINED { products[(first + i) * vectors + j] = value; });
    }
  }

  // columns[d] += the sum over the keys of rows[key][d] * weights[key]
  template <class Meanwhile>
  void add_weighted(const Vector* weights, long vectors, Vector* columns, Meanwhile meanwhile) const {
    for (long first = 0; first < dim; first += ROWS) {
      meanwhile();
      tile(
          vectors, count, [&](long i, long key) INLINED { return rows[key][first + i]; }, weights, vectors,
          [&](long i, long j, Vector value) INLINED { columns[(first + i) * vectors + j] += value; });
    }
  }
};

// The online softmax of a tile's queries, which takes their keys chunk by chunk.
struct Softmax {
  Tile own;
  Vector *query, *output, peak[VECTORS], mass[VECTORS] = {};

  // `room` has two vectors for each of the tile's and each dimension.
  Softmax(const Attention& layer, Tile tile, const float* queries, Vector* room)
      : own(tile), query(room), output(room + layer.dim * tile.vectors) {
    own.read(queries, query);
    for (long cell = 0; cell < own.dim * own.vectors; cell++)
      query[cell] *= float(layer.scale), output[cell] = Vector{};
    std::fill_n(peak, VECTORS, filled(MASKED / 2));
  }

  template <class Meanwhile>
  void add(const Key* seen, const Chunk& key, const Chunk& value, Meanwhile meanwhile) {
    long vectors = own.vectors;
    Vector scores[CHUNK * VECTORS];
    key.times(query, vectors, scores, meanwhile);
    for (long j = 0; j < vectors; j++) {
      Vector top = peak[j], *column = scores + j;
      for (long n = 0; n < key.count; n++) {
        top = larger(top, column[n * vectors] = own.masked(column[n * vectors], seen[n], j));
      }
      Vector kept = exponential(peak[j] - top), added = {};
      for (long n = 0; n < key.count; n++) added += column[n * vectors] = exponential(column[n * vectors] - top);
      for (long d = 0; d < own.dim; d++) output[d * vectors + j] *= kept;
      peak[j] = top, mass[j] = mass[j] * kept + added;
    }
    value.add_weighted(scores, vectors, output, meanwhile);
  }

  void write(float* out, float* normalisers) {
    for (long j = 0; j < own.vectors; j++) {
      Vector share = mass[j] == 0 ? Vector{} : 1 / mass[j];  // padding sees nothing
      for (long d = 0; d < own.dim; d++) output[d * own.vectors + j] *= share;
    }
    own.write(output, out);
    for (long lane = 0; normalisers && lane < own.lanes; lane++) {
      normalisers[own.offsets[lane]] = peak[lane / LANES][lane % LANES] + std::log(mass[lane / LANES][lane % LANES]);
    }
  }
};

// Calls `read(first, rows, offset, n)` for each run of LANES keys or values and each query head `n`, whose key head
// begins at `offset` in the rows. It fetches the next run meanwhile.
template <class Read>
INLINE void in_runs(const Attention& layer, const float* all, long head, long heads, const std::vector<long>& places,
                    Read read) {
  long total = places.size(), group = layer.heads / layer.key_heads, fetched = 0;
  auto start_of = [&](long key) {
    return all + (places[std::min(key, total - 1)] * layer.key_heads + head) * layer.dim;
  };
  for (long first = 0; first < total; first += LANES) {
    const float* rows[LANES];
    for (long i = 0; i < LANES; i++) rows[i] = start_of(first + i);
    for (long n = 0; n < heads * group; n++) {
      for (long stop = std::min(first + LANES + blocks(LANES * (n + 1), heads * group), total); fetched < stop;
           fetched++) {
        for (long at = 0; at < heads * layer.dim; at += LINE) __builtin_prefetch(start_of(fetched) + at, 0, 2);
      }
      read(first, rows, n / group * layer.dim, n);
    }
  }
}

// Begins the softmaxes of a tile's token with keys that no other token sees. Across a vector, its few queries would
// leave most lanes idle, so here the dimensions lie across it. `dim` is a multiple of LANES.
void attend_alone(const Attention& layer, long token, long head, const std::vector<long>& places, const float* queries,
                  const float* keys, const float* values, std::vector<Softmax>& by_head) {
  long heads = by_head.size(), group = layer.heads / layer.key_heads, dim = layer.dim, total = places.size();
  long runs = blocks(total, LANES);
  thread_local std::vector<float> room;
  room.resize(std::max<long>(room.size(), heads * group * (runs * LANES + dim)));
  float *scores = room.data(), *outputs = scores + heads * group * runs * LANES;
  std::fill_n(outputs, heads * group * dim, 0);
  const float* query = queries + by_head[0].own.offsets[token * group] * dim;
  in_runs(layer, keys, head, heads, places, [&](long first, const float** rows, long offset, long n) INLINED {
    Vector sums[LANES] = {};
    for (long d = 0; d < dim; d += LANES) {
      Vector part = load(query + n * dim + d);
      UNROLLED for (long i = 0; i < LANES; i++) sums[i] += part * load(rows[i] + offset + d);
    }
    store(scores + n * runs * LANES + first, sum_of_each(sums) * float(layer.scale));
  });
  for (long n = 0; n < heads * group; n++) {
    float* own = scores + n * runs * LANES;
    std::fill(own + total, own + runs * LANES, MASKED);
    Vector tops = filled(MASKED), mass = {};
    for (long i = 0; i < total; i += LANES) tops = larger(tops, load(own + i));
    float top = largest(tops);
    for (long i = 0; i < total; i += LANES) store(own + i, exponential(load(own + i) - top)), mass += load(own + i);
    long lane = token * group + n % group;
    by_head[n / group].peak[lane / LANES][lane % LANES] = top;
    by_head[n / group].mass[lane / LANES][lane % LANES] = sum(mass);
  }
  in_runs(layer, values, head, heads, places, [&](long first, const float** rows, long offset, long n) INLINED {
    const float* weights = scores + n * runs * LANES + first;
    for (long d = 0; d < dim; d += LANES) {
      Vector sums[4] = {load(outputs + n * dim + d)};
      UNROLLED for (long i = 0; i < LANES; i++) sums[i % 4] += weights[i] * load(rows[i] + offset + d);
      store(outputs + n * dim + d, sums[0] + sums[1] + (sums[2] + sums[3]));
    }
  });
  for (long n = 0; n < heads * group; n++) {
    Softmax& softmax = by_head[n / group];
    float* column = reinterpret_cast<float*>(softmax.output) + token * group + n % group;
    for (long d = 0; d < dim; d++) column[d * softmax.own.vectors * LANES] = outputs[n * dim + d];
  }
}

// Attends from some tokens with the key heads from `head` on. Several at once read each key's memory in one piece.
// `alone` has, for each of the first tokens, the places of further keys that only it sees.
void attend(const Attention& layer, const long* tokens, long count, long head, long heads, const std::vector<Key>& seen,
            const std::vector<std::vector<long>>& alone, const float* queries, const float* keys, const float* values,
            float* out, float* normalisers) {
  long room = 2 * VECTORS * layer.dim, total = seen.size(), fetched = 0, until = std::min(CHUNK, total);
  // A decoding step waits for memory, so the next chunk is fetched a little at a time while this one is computed.
  auto fetch = [&](long most) INLINED {
    for (long stop = std::min(fetched + most, until); fetched < stop; fetched++) {
      long start = (seen[fetched].place * layer.key_heads + head) * layer.dim;
      for (long at = start; at < start + heads * layer.dim; at += LINE) {
        __builtin_prefetch(keys + at, 0, 2), __builtin_prefetch(values + at, 0, 2);
      }
    }
  };
  fetch(CHUNK);
  Vector* rooms = scratch(heads * room);
  std::vector<Softmax> by_head;
  by_head.reserve(heads);
  for (long n = 0; n < heads; n++) {
    by_head.emplace_back(layer, Tile(layer, head + n, tokens, count), queries, rooms + n * room);
  }
  for (long token = 0; token < long(alone.size()); token++) {
    if (!alone[token].empty()) attend_alone(layer, token, head, alone[token], queries, keys, values, by_head);
  }
  long at_a_time = blocks(CHUNK * ROWS, heads * (CHUNK + layer.dim));
  for (long first = 0; first < total; first += CHUNK) {
    until = std::min(first + 2 * CHUNK, total);
    for (long n = 0; n < heads; n++) {
      auto chunk_of = [&](const float* all) { return Chunk(layer, all, head + n, &seen[first], total - first); };
      by_head[n].add(&seen[first], chunk_of(keys), chunk_of(values), [&]() INLINED { fetch(at_a_time); });
    }
  }
  for (Softmax& each : by_head) each.write(out, normalisers);
}

// Adds to each key's row of `grads` the sum over the lanes of its weight there times that lane's row.
void add_to_keys(const Attention& layer, const Tile& own, long head, const Key* keys, long count, const Vector* weights,
                 const Vector* rows, float* grads) {
  long width = blocks(layer.dim, LANES), at_once = blocks(width, blocks(width, VECTORS)), stride = own.vectors * LANES;
  for (long first = 0; first < count; first += ROWS) {
    const float* factors = reinterpret_cast<const float*>(weights) + first * stride;
    for (long start = 0; start < width; start += at_once) {
      auto add = [&](long i, long j, Vector value) INLINED {
        if (first + i >= count) return;
        long d = (start + j) * LANES;
        float* to = grads + (keys[first + i].place * layer.key_heads + head) * layer.dim + d;
        store(to, value + load(to, layer.dim - d), layer.dim - d);
      };
      tile(
          std::min(at_once, width - start), own.lanes,
          [&](long i, long lane) INLINED { return factors[i * stride + lane]; }, rows + start, width, add);
    }
  }
}

long tokens_in(const Attention& layer, long lanes) {
  return std::clamp(lanes / (layer.heads / layer.key_heads), 1L, MOST_TOKENS);
}

// Node k is on the path of node q when k <= q < ends[k].
struct Tree {
  const long *ends, *positions;
  long nodes;

  // Lists the nodes of the tile that starts at `first`, and the keys that they see. Returns how many nodes it has.
  long tile_at(const Attention& layer, long first, long* tokens, std::vector<Key>& seen) const {
    long count = std::min(tokens_in(layer, COLUMNS), nodes - first);
    std::iota(tokens, tokens + count, first);
    seen.clear();
    for (long key = 0; key<first + count; key = ends[key]> first ? key + 1 : ends[key]) {
      long from = std::max(key - first, 0L), to = std::clamp(ends[key] - first, 0L, count);
      unsigned seen_by = to > from ? (1UL << to) - (1UL << from) : 0;
      for (long token = from; layer.window && token < to; token++) {
        if (positions[first + token] - positions[key] >= layer.window) seen_by &= ~(1u << token);
      }
      if (seen_by) seen.push_back({key, seen_by});
    }
    return count;
  }
};

// Lists the keys that some of a step's tokens see. A page that several of them have is listed once.
void keys_in_pages(const Pages& pages, long window, const long* tokens, long count, std::vector<Key>& seen) {
  long size = pages.page_size, last = 0;
  for (long token = 0; token < count; token++) last = std::max(last, pages.positions[tokens[token]]);
  seen.clear();
  for (long column = 0; column * size <= last; column++) {
    auto page_of = [&](long token) {
      return pages.tables[pages.sequences[tokens[token]] * pages.table_width + column];
    };
    for (long first = 0, stop = 0; first < count; first = stop) {
      while (stop < count && page_of(stop) == page_of(first)) stop++;
      for (long offset = 0; offset < size; offset++) {
        unsigned seen_by = 0;
        for (long token = first; token < stop; token++) {
          long back = pages.positions[tokens[token]] - column * size - offset;
          seen_by |= unsigned(back >= 0 && (!window || back < window)) << token;
        }
        if (seen_by) seen.push_back({page_of(first) * size + offset, seen_by});
      }
    }
  }
}

// Moves the keys that only one token sees out of `seen`, where `attend_alone` is faster for them.
void set_apart(const Attention& layer, long count, std::vector<Key>& seen, std::vector<std::vector<long>>& alone) {
  alone.resize(count);
  for (auto& places : alone) places.clear();
  if (layer.dim % LANES || layer.heads / layer.key_heads > LANES / 2) return;
  long kept = 0;
  for (Key key : seen) {
    if (key.seen_by & (key.seen_by - 1))
      seen[kept++] = key;
    else
      alone[__builtin_ctz(key.seen_by)].push_back(key.place);
  }
  seen.resize(kept);
}

}  // namespace

extern "C" void paged_attention(const Attention* layer, const Pages* pages, const float* queries, const float* keys,
                                const float* values, float* out) {
  // In this order, tokens that share pages are neighbours.
  std::vector<long> order(pages->tokens), starts;
  std::iota(order.begin(), order.end(), 0);
  auto table = [&](long token) { return pages->tables + pages->sequences[token] * pages->table_width; };
  std::stable_sort(order.begin(), order.end(), [&](long a, long b) {
    long width = table(a) == table(b) ? 0 : pages->table_width;
    return std::lexicographical_compare(table(a), table(a) + width, table(b), table(b) + width);
  });
  // One sequence fills a whole tile. Several share one vector, since each pays for the others' own keys, and come in
  // powers of two, by which groups divide evenly.
  long sharing = 1L << std::ilogb(tokens_in(*layer, LANES));
  for (long first = 0, stop = 0; first < pages->tokens; first = stop) {
    auto extend = [&](long most, auto belongs) {
      while (stop < std::min(first + most, pages->tokens) && belongs(table(order[stop]))) stop++;
    };
    extend(tokens_in(*layer, COLUMNS), [&](const long* other) { return other == table(order[first]); });
    extend(sharing, [&](const long* other) { return *other == *table(order[first]); });
    starts.push_back(first);
  }
  long tiles = starts.size();
  starts.push_back(pages->tokens);
  long parts = tiles < 2 * omp_get_max_threads() ? layer->key_heads : 1, heads = layer->key_heads / parts;
#pragma omp parallel
  {
    thread_local std::vector<Key> seen;
    thread_local std::vector<std::vector<long>> alone;
#pragma omp for schedule(dynamic) nowait
    for (long job = 0; job < tiles * parts; job++) {
      long number = job / parts, count = starts[number + 1] - starts[number];
      const long* tokens = &order[starts[number]];
      keys_in_pages(*pages, layer->window, tokens, count, seen);
      set_apart(*layer, count, seen, alone);
      attend(*layer, tokens, count, job % parts, heads, seen, alone, queries, keys, values, out, nullptr);
    }
  }
}

extern "C" void tree_attention(const Attention* layer, const long* ends, const long* positions, long nodes,
                               const float* queries, const float* keys, const float* values, float* out,
                               float* normalisers) {
  Tree tree{ends, positions, nodes};
  long size = tokens_in(*layer, COLUMNS), tiles = blocks(nodes, size);
#pragma omp parallel
  {
    std::vector<Key> seen;
#pragma omp for schedule(dynamic) nowait
    for (long job = 0; job < tiles * layer->key_heads; job++) {
      long tokens[MOST_TOKENS], count = tree.tile_at(*layer, job % tiles * size, tokens, seen);
      attend(*layer, tokens, count, job / tiles, 1, seen, {}, queries, keys, values, out, normalisers);
    }
  }
}

// The keys' and values' gradients are added to `copies` tensors of each, so that no two threads write to one place.
extern "C" void tree_attention_backward(const Attention* layer, const long* ends, const long* positions, long nodes,
                                        const float* queries, const float* keys, const float* values, const float* out,
                                        const float* normalisers, const float* grad, float* query_grad,
                                        float* key_grads, float* value_grads, long copies) {
  Tree tree{ends, positions, nodes};
  long size = tokens_in(*layer, COLUMNS), dim = layer->dim, width = blocks(dim, LANES);
  float scale = layer->scale;
  auto nothing = [] {};
#pragma omp parallel for schedule(dynamic)
  for (long job = 0; job < copies * layer->key_heads; job++) {
    long head = job / copies, copy = job % copies * nodes * layer->key_heads * dim;
    Vector *query = scratch(VECTORS * (3 * dim + 2 * CHUNK) + 2 * COLUMNS * width), *pull = query + VECTORS * dim;
    Vector *result = pull + VECTORS * dim, *weights = result + VECTORS * dim, *slopes = weights + VECTORS * CHUNK;
    Vector *query_rows = slopes + VECTORS * CHUNK, *pull_rows = query_rows + COLUMNS * width;
    std::vector<Key> seen;
    for (long node = job % copies * size; node < nodes; node += copies * size) {
      long tokens[MOST_TOKENS], count = tree.tile_at(*layer, node, tokens, seen);
      Tile own(*layer, head, tokens, count);
      long vectors = own.vectors, total = seen.size();
      Vector normaliser[VECTORS] = {}, mean[VECTORS] = {};
      own.read(queries, query), own.read(grad, pull), own.read(out, result);
      for (long d = 0; d < dim; d++) {
        for (long j = 0, cell = d * vectors; j < vectors; j++, cell++) {
          mean[j] += pull[cell] * result[cell], query[cell] *= scale, result[cell] = Vector{};
        }
      }
      for (long lane = 0; lane < own.lanes; lane++) {
        normaliser[lane / LANES][lane % LANES] = normalisers[own.offsets[lane]];
        for (long d = 0; d < dim; d += LANES) {
          query_rows[lane * width + d / LANES] = load(queries + own.offsets[lane] * dim + d, dim - d);
          pull_rows[lane * width + d / LANES] = load(grad + own.offsets[lane] * dim + d, dim - d);
        }
      }
      for (long first = 0; first < total; first += CHUNK) {
        Chunk key(*layer, keys, head, &seen[first], total - first);
        key.times(query, vectors, weights, nothing);
        Chunk(*layer, values, head, &seen[first], total - first).times(pull, vectors, slopes, nothing);
        for (long n = 0; n < key.count; n++) {
          for (long j = 0, cell = n * vectors; j < vectors; j++, cell++) {
            weights[cell] = exponential(own.masked(weights[cell], seen[first + n], j) - normaliser[j]);
            slopes[cell] = weights[cell] * (slopes[cell] - mean[j]) * scale;
          }
        }
        key.add_weighted(slopes, vectors, result, nothing);
        add_to_keys(*layer, own, head, &seen[first], key.count, slopes, query_rows, key_grads + copy);
        add_to_keys(*layer, own, head, &seen[first], key.count, weights, pull_rows, value_grads + copy);
      }
      own.write(result, query_grad);
    }
  }
}
