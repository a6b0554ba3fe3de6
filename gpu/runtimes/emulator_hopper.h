// Emulates Hopper's asynchronous TMA and wgmma for hopper_ptx.cuh. It follows emulator.h.
//
// All of it happens as late as it may. A copy poisons its target at once, and lands only when its
// barrier is waited for. A wgmma reads and writes only when its group is waited for. And a thread
// whose arrival completes a phase yields, so that waiting threads overtake the rest of its warp.
#define __grid_constant__
#define __cluster_dims__(...)

namespace emulator {

using Half = unsigned short;

static unsigned shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - setup.shared;
}

static Half* swizzled(unsigned address) {
  if (address >= unsigned(setup.shared_bytes)) stop("an access outside shared memory");
  return reinterpret_cast<Half*>(setup.shared + (address ^ (address >> 3 & 0x70)));
}

// ---- TMA ----

// The fields of `_encode_tensor_map` in emulated.py.
struct TensorMap {
  const Half* data;
  long long batches, rows, columns;
};

// A bulk copy of plain bytes, or without `from` a TMA load of a box.
struct Transfer {
  void* to;
  int bytes;
  const void* from;
  TensorMap map;
  int batch, row, column;
  const void* barrier;

  void land() const {
    if (from) return void(memcpy(to, from, bytes));
    for (long long i = 0, r = row; i < 64; ++i, ++r)
      for (long long j = 0, c = column; j < 64; j += 8, c += 8) {
        Half* run = swizzled(shared_address(to) + 128 * i + 2 * j);
        bool inside = batch < map.batches && 0 <= r && r < map.rows && 0 <= c && c < map.columns;
        if (inside) memcpy(run, map.data + (batch * map.rows + r) * map.columns + c, 16);
        else memset(run, 0, 16);
      }
  }
};

static List<Transfer, 64> transfers;

// A TMA store of a box.
struct Store {
  TensorMap map;
  int row, column;
  const void* from;

  void land() const {
    for (long long i = 0, r = row; i < 64 && r < map.rows; ++i, ++r)
      for (long long j = 0, c = column; j < 64 && c < map.columns; j += 8, c += 8)
        memcpy(const_cast<Half*>(map.data) + r * map.columns + c,
               swizzled(shared_address(from) + 128 * i + 2 * j), 16);
  }
};

static List<Store, 16> stores;

struct Barrier {
  int bytes_due;
  unsigned arrivals : 15, arrived : 15, parity : 1;

  void init(int count) { *this = {0, unsigned(count), 0, 0}, transfers.clear(); }

  void count(int threads, int bytes) {
    arrived += threads, bytes_due -= bytes, signalled = true;
    if (arrived > arrivals) stop("too many threads arrive at a barrier");
    if (arrived < arrivals || bytes_due) return;
    arrived = 0, parity ^= 1;
    if (threads) yield(GIVING_WAY);
  }

  void start(Transfer transfer) {
    unsigned address = shared_address(transfer.to);
    bool aligned = transfer.from ? (address | size_t(transfer.from) | transfer.bytes) % 16 == 0
                                 : address % 1024 == 0 && transfer.column % 8 == 0;
    if (!aligned) stop("a misaligned access");
    swizzled(address + transfer.bytes - 2);
    memset(transfer.to, 0xff, transfer.bytes);
    transfer.barrier = this;
    transfers.push_back(transfer), signalled = has_transfers = true;
  }

  void wait(unsigned ended) {
    while (parity == ended) {
      int kept = 0;
      for (Transfer& transfer : transfers)
        if (transfer.barrier == this) transfer.land(), count(0, transfer.bytes);
        else transfers.items[kept++] = transfer;
      transfers.count = kept, has_transfers = kept;
      if (parity == ended) yield(POLLING);
    }
  }
};

// ---- wgmma ----

// One thread's part of a wgmma: rows g and g + 8 of its warp, and two of every 8 columns.
struct Wgmma {
  float* d;
  int count;
  unsigned b;
  bool b_by_rows, adds;
  long long a = -1;  // a descriptor, unless `rows` hold the operand already
  bool e4m3 = false;
  float rows[2][16];
  int group;

  static float widen(Half x) { return __uint_as_float(unsigned(x) << 16); }

  // Row i, from column j to the end of its run of 8, counted from where the descriptor points.
  static const Half* at(unsigned descriptor, unsigned i, unsigned j) {
    unsigned corner = descriptor % 0x4000 * 16, next_box = (descriptor >> 16) * 16;
    return swizzled(corner + 128 * i + j / 64 * next_box + j % 64 * 2);
  }

  static unsigned pair(const Half* first) { return *(const unsigned*)first; }

  // Of two pairs, one for each column: the first halves, and the second.
  static void widen(unsigned left, unsigned right, Square& first, Square& second) {
    Bits bits{left, right, left, right};
    first = Square(bits << 16), second = Square(bits & 0xffff0000);
  }

  void run() {
    int top = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    if (e4m3) return run_e4m3(top, t);
    Square left[16], right[16];
    for (int k = 0; k < 16; ++k) {
      for (int r = 0; a >= 0 && r < 2; ++r) rows[r][k] = widen(*at(a, top + 8 * r, k));
      left[k] = Square{rows[0][k], rows[0][k], rows[1][k], rows[1][k]};
    }
    for (int e = 0, n = 2 * t; e < count; e += 4, n += 8) {
      for (int run = 0; run < 16; run += 8) read_right(right + run, run, n);
      Square total{};
      if (adds) memcpy(&total, d + e, sizeof total);
      for (int k = 0; k < 16; k += 2)  // in the order of `mma`
        total += left[k] * right[k] + left[k + 1] * right[k + 1];
      memcpy(d + e, &total, sizeof total);
    }
  }

  void run_e4m3(int top, int t) {
    Bits left[8];
    for (int k = 0; k < 16; k += 2) {
      unsigned upper = pair(at(a, top, k)), lower = pair(at(a, top + 8, k));
      left[k / 2] = Bits{upper, upper, lower, lower};
    }
    for (int e = 0, n = 2 * t; e < count; e += 4, n += 8) {
      Square total{};
      if (adds) memcpy(&total, d + e, sizeof total);
      for (int k = 0; k < 16; k += 2) {
        unsigned first = pair(at(b, n, k)), second = pair(at(b, n + 1, k));
        total += dot_e4m3(left[k / 2], Bits{first, second, first, second});
      }
      memcpy(d + e, &total, sizeof total);
    }
  }

  // Columns n and n + 1 of b, for the 8 inner indices from k on.
  void read_right(Square* to, int k, int n) const {
    if (b_by_rows) {
      for (int i = 0; i < 8; ++i) {
        unsigned both = pair(at(b, k + i, n));
        to[i] = Square(Bits{both << 16, both & 0xffff0000, both << 16, both & 0xffff0000});
      }
    } else {
      const Half *left = at(b, n, k), *right = at(b, n + 1, k);
      for (int i = 0; i < 8; i += 2) widen(pair(left + i), pair(right + i), to[i], to[i + 1]);
    }
  }
};

struct Wgmmas {
  List<Wgmma, 32> running;
  int groups;
  bool fenced;  // since the thread last had all its registers to itself

  void start(Wgmma wgmma) {
    if (!fenced) stop("a wgmma has no fence before it");
    wgmma.group = groups, running.push_back(wgmma);
  }

  void start(Wgmma wgmma, const unsigned (&a)[4]) {
    struct Fragment {
      unsigned a[4];
    };
    const Fragment* quad = exchange(Fragment{{a[0], a[1], a[2], a[3]}}) + threadIdx.x % 32 / 4 * 4;
    for (int r = 0; r < 2; ++r)
      for (int k = 0; k < 16; ++k)
        wgmma.rows[r][k] = Wgmma::widen(quad[k % 8 / 2].a[r + k / 8 * 2] >> k % 2 * 16);
    start(wgmma);
  }

  void commit() { ++groups; }

  void finish(int but) {
    int kept = 0;
    for (Wgmma& wgmma : running)
      if (wgmma.group < groups - but) wgmma.run();
      else running.items[kept++] = wgmma;
    running.count = kept, fenced &= kept > 0;
    __syncwarp();
  }
};

// What an earlier block left running is dropped.
static Wgmmas& wgmmas() {
  static Wgmmas of_thread[MAX_BLOCK];
  static unsigned long long block_of[MAX_BLOCK];
  Wgmmas& own = of_thread[threadIdx.x];
  if (block_of[threadIdx.x] != blocks_begun) own.running.clear(), own.fenced = false;
  block_of[threadIdx.x] = blocks_begun;
  return own;
}

// A block that has a processor to itself starts with even shares of its 65,536 registers.
static void set_registers(int count, bool more) {
  int share = 65536 / blockDim.x / 8 * 8;
  if (more ? count < share : count > share) stop("registers are reallocated the wrong way");
}

}  // namespace emulator
