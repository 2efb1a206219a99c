// Entries in PyTorch's dispatcher that run plans without Python. cpp_executor.py calls the functions at the end of this
// file, and encoding.py writes the words that `Entry::run` reads. An entry is registered once, and has a switch.
// Has run with torch 2.11 to 2.14. Where it does not compile, Python does its work.

#include <Python.h>

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>

#include <bit>
#include <numeric>

namespace torch::autograd {
int get_current_graph_task_id();  // its header would double the time of a build
}

namespace {
using at::Tensor, c10::DispatchKey, c10::DispatchKeySet, c10::IValue, c10::ScalarType, torch::jit::Stack;
using Word = int64_t;

// encoding.py has the same limits and lists, entries.py the same settings, and tape.py the same operations.
constexpr int MOST_REGISTERS = 2048, MOST_PARAMETERS = 256, MOST_TENSOR_MAPS = 4, MOST_PLANS = 256;
enum Ending { RESULTS, RETRY, REFUSAL, PYTHON };
enum Setting { OFF, ON, IN_PYTHON };
enum Tag { NONE, BOOL, CONSTANT, REGISTER, SLOT, ARGUMENT, INT_LIST, TENSOR_LIST, ADDRESS, TENSOR_MAP, SHAPE_IN, REAL };
enum Op {
    ADD, SUBTRACT, MULTIPLY, FLOOR_DIVIDE, CEIL_DIVIDE, MODULO, SHIFT_LEFT, SHIFT_RIGHT, AND, OR, XOR, MINIMUM, MAXIMUM, GCD,
    LESS, BIT_LENGTH, ISQRT, REAL_ADD, REAL_SUBTRACT, REAL_MULTIPLY, REAL_LESS, REAL_EQUAL, TO_REAL, REAL_DIVIDE, FLOOR,
    INTEGER_BITS, REAL_BITS, IF_EQUAL, IF_UNEQUAL, IF_LESS, IF_NOT_LESS
};

// CUDA's driver, declared here so that the build needs no toolkit.
struct alignas(128) TensorMap { uint64_t words[16]; };
struct LaunchAttribute { int id; alignas(8) int value[16]; };
struct LaunchConfig { unsigned grid[3], block[3], shared_bytes; void* stream; LaunchAttribute* attributes; unsigned count; };
struct Driver {
    int (*launch)(const LaunchConfig*, void* function, void** parameters, void** extra);
    int (*encode)(TensorMap*, int type, unsigned rank, void* start, const Word* shape, const Word* strides,
                  const unsigned* box, const unsigned* steps, int interleave, int swizzle, int promotion, int fill);
    int (*current_context)(void** context);
    int (*describe_error)(int error, const char** text);
    int (*current_stream)(int device, void** stream);  // PyTorch's
    Word version;
};
const Driver* driver;

void check(int error) {
    const char* text = "unknown";
    if (error) driver->describe_error(error, &text);
    TORCH_CHECK(!error, "CUDA error in a kernel of flag_gems: ", text);
}

bool is_tracked(const Tensor& tensor) {
    return tensor.defined() && ((tensor.requires_grad() && c10::GradMode::is_enabled()) || tensor._fw_grad(0).defined());
}

// A call as arguments.py describes it: a key, the inputs in the first registers, and the tensors in the first slots.
struct Call {
    c10::SmallVector<char, 256> key;
    c10::SmallVector<Tensor, 16> slots;
    Word registers[MOST_REGISTERS];
    int inputs = 0;
    bool takes_coo = false;

    // False if only Python can take the call: it has unusual arguments, or something may be watching it.
    bool describe(const Stack& stack) {
        auto local = c10::impl::tls_local_dispatch_key_set();
        if (local.included_.raw_repr() & ~c10::default_included_set.raw_repr()) return false;
        differentiates = !local.excluded_.has(DispatchKey::AutogradFunctionality);
        key.push_back(at::globalContext().deterministicAlgorithms());
        key.push_back(char(at::globalContext().float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL)));
        return std::all_of(stack.begin(), stack.end(), [&](const IValue& item) { return describe(item); });
    }

  private:
    bool differentiates = false;

    bool add_inputs(c10::IntArrayRef values) {
        if (inputs + values.size() > MOST_REGISTERS) return false;
        for (Word value : values) key.push_back(std::clamp<Word>(registers[inputs++] = value, -1, 2));
        return true;
    }

    bool describe(const IValue& item) {
        if (item.isTensor() && item.toTensor().defined()) return describe(item.toTensor());
        if (item.isTensor() || item.isNone()) return key.push_back('n'), true;
        if (item.isBool()) return key.push_back(item.toBool() ? 'T' : 'F'), true;
        if (item.isInt()) return key.push_back('i'), add_inputs(item.toInt());
        if (item.isDouble()) {
            double real = item.toDouble();
            key.push_back(real == 1 ? '1' : real != 0 ? 'r' : std::signbit(real) ? '-' : '0');
            return real == 0 || real == 1 || add_inputs(std::bit_cast<Word>(real));
        }
        key.push_back(item.isString() ? '"' : '[');
        if (item.isString()) key.append(item.toStringRef().begin(), item.toStringRef().end());
        else if (!item.isList()) return false;
        else for (const IValue& member : item.toListRef()) if (!describe(member)) return false;
        return key.push_back(']'), true;
    }

    bool describe(const Tensor& tensor) {
        constexpr DispatchKeySet plain({DispatchKey::CPU, DispatchKey::CUDA, DispatchKey::SparseCsr, DispatchKey::ADInplaceOrView,
                                        DispatchKey::AutogradFunctionality, DispatchKey::AutocastCPU, DispatchKey::AutocastCUDA});
        if (tensor.key_set().raw_repr() & ~(takes_coo ? plain | c10::sparse_ks : plain).raw_repr()) return false;
        if (differentiates && is_tracked(tensor)) return false;
        key.append({'t', char(tensor.layout()), char(tensor.dim())});
        if (tensor.layout() == at::kStrided) return describe_strided(tensor);
        if (tensor.is_sparse()) {
            auto* coo = static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
            key.push_back(coo->coalesced());
            return add_inputs(tensor.sizes()) && describe_strided(coo->indices()) && describe_strided(coo->values());
        }
        if (!tensor.key_set().has_all(c10::sparse_csr_ks)) return true;
        auto* sparse = static_cast<at::SparseCsrTensorImpl*>(tensor.unsafeGetTensorImpl());
        return add_inputs(tensor.sizes()) && describe_strided(sparse->compressed_indices()) &&
               describe_strided(sparse->plain_indices()) && describe_strided(sparse->values());
    }

    bool describe_strided(const Tensor& tensor) {
        slots.push_back(tensor);
        auto first = std::find_if(slots.begin(), slots.end(), [&](const Tensor& other) { return other.is_same(tensor); });
        auto device = tensor.device();
        key.append({char(tensor.scalar_type()), char(device.type()), device.index(), char(tensor.dim()), char(first - slots.begin())});
        if (!(add_inputs(Word(tensor.data_ptr())) && add_inputs(tensor.sizes()) && add_inputs(tensor.strides()))) return false;
        if (!tensor.is_cpu() || tensor.numel() != 1) return true;
        return (tensor.is_floating_point() || at::isIntegralType(tensor.scalar_type(), true)) &&
               tensor.scalar_type() != at::kUInt64 && describe(IValue(tensor.item()));
    }
};

bool convert(const c10::Scalar& value, ScalarType dtype, Word& bits) try {
    auto real = [&]<class Real, class Bits>(Real, Bits) {
        double wide = value.toDouble();
        bits = std::bit_cast<Bits>(value.to<Real>());
        return !(std::abs(wide) > double(std::numeric_limits<Real>::max()) && std::isfinite(wide));
    };
    switch (dtype) {
        case at::kHalf: return real(at::Half(), int16_t());
        case at::kBFloat16: return real(at::BFloat16(), int16_t());
        case at::kFloat: return real(float(), int32_t());
        case at::kDouble: return real(double(), int64_t());
        case at::kBool: return bits = value.toBool(), true;
        case at::kByte: return bits = int8_t(value.toByte()), true;
        case at::kChar: return bits = value.toChar(), true;
        case at::kShort: return bits = value.toShort(), true;
        case at::kInt: return bits = value.toInt(), true;
        default: return bits = value.toLong(), true;
    }
} catch (const std::exception&) {  // an overflow, for which Python has the words
    return false;
}

// As in Python, except that it also fails where 64 bits would not do.
bool compute(Op op, Word a, Word b, Word& result) {
    double x = std::bit_cast<double>(a), y = std::bit_cast<double>(b);
    auto real = [&](double value) { return result = std::bit_cast<Word>(value), true; };
    switch (op) {
        case ADD: return !__builtin_add_overflow(a, b, &result);
        case SUBTRACT: return !__builtin_sub_overflow(a, b, &result);
        case MULTIPLY: return !__builtin_mul_overflow(a, b, &result);
        case FLOOR_DIVIDE: return b > 0 && (result = a / b - (a % b < 0), true);
        case CEIL_DIVIDE: return b > 0 && (result = a / b + (a % b > 0), true);
        case MODULO: return b > 0 && (result = a % b + (a % b < 0) * b, true);
        case SHIFT_LEFT: return b >= 0 && b < 63 && !__builtin_mul_overflow(a, Word(1) << b, &result);
        case SHIFT_RIGHT: return b >= 0 && (result = a >> std::min<Word>(b, 63), true);
        case AND: return result = a & b, true;
        case OR: return result = a | b, true;
        case XOR: return result = a ^ b, true;
        case MINIMUM: return result = std::min(a, b), true;
        case MAXIMUM: return result = std::max(a, b), true;
        case GCD: return result = std::gcd(a, b), true;
        case LESS: return result = a < b, true;
        case BIT_LENGTH: return a >= 0 && (result = std::bit_width(uint64_t(a)), true);
        case ISQRT: return a >= 0 && a < Word(1) << 52 && (result = Word(std::sqrt(double(a))), true);
        case REAL_ADD: return real(x + y);
        case REAL_SUBTRACT: return real(x - y);
        case REAL_MULTIPLY: return real(x * y);
        case REAL_LESS: return result = x < y, true;
        case REAL_EQUAL: return result = x == y, true;
        case TO_REAL: return a >= -(Word(1) << 53) && a <= Word(1) << 53 && real(double(a));
        case REAL_DIVIDE: return y != 0 && real(x / y);
        case FLOOR: return std::abs(x) < 0x1p62 && (result = Word(std::floor(x)), true);
        case INTEGER_BITS: return convert(a, ScalarType(b), result);
        case REAL_BITS: return convert(x, ScalarType(b), result);
        case IF_EQUAL: return a == b;
        case IF_UNEQUAL: return a != b;
        case IF_LESS: return a < b;
        default: return a >= b;
    }
}

// Goes through a plan's words, once.
struct Reader {
    const Word* at;
    Call& call;

    Word next() { return *at++; }
    Word size() { return call.registers[next()]; }
    double real() { return std::bit_cast<double>(size()); }
    Tensor& slot() { return call.slots[next()]; }

    c10::DimVector sizes() {
        c10::DimVector found(next());
        for (Word& item : found) item = size();
        return found;
    }

    c10::Device device() {
        auto type = c10::DeviceType(next());
        return {type, c10::DeviceIndex(next())};
    }

    Word address() {
        const Tensor& tensor = slot();  // an empty workspace is not allocated
        return Word(tensor.defined() ? tensor.const_data_ptr() : nullptr) + size();
    }

    bool guards_hold() {
        Word *registers = call.registers, *result = registers + call.inputs;
        for (Word left = next(); left; left--) *result++ = next();
        for (Word left = next(); left; left--) {
            Word word = next(), op = word & 0xffff;
            if (!compute(Op(op), registers[word >> 16 & 0xffff], registers[word >> 32], *result)) return false;
            result += op < IF_EQUAL;
        }
        return true;
    }

    void allocate() {
        Tensor& made = slot();
        auto dtype = ScalarType(next());
        bool on_gpu = next();
        auto shape = sizes(), strides = sizes();
        auto* allocator = on_gpu ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetCPUAllocator();
        DispatchKeySet keys(on_gpu ? DispatchKey::CUDA : DispatchKey::CPU);
        made = at::detail::empty_strided_generic(shape, strides, allocator, keys, dtype);
    }

    Stack values(const Stack& arguments) {
        Stack found(next());
        for (IValue& item : found) switch (next()) {
            case BOOL: item = bool(next()); break;
            case REGISTER: item = size(); break;
            case REAL: item = real(); break;
            case SLOT: item = slot(); break;
            case ARGUMENT: item = arguments[next()]; break;
            case INT_LIST: item = c10::IntArrayRef(sizes()); break;
            case SHAPE_IN: item = c10::IntArrayRef(slot().item().toLong()); break;
            case TENSOR_LIST: {
                c10::List<std::optional<Tensor>> list;
                for (IValue& member : values(arguments)) list.push_back(std::move(member).toOptional<Tensor>());
                item = std::move(list);
            }
        }
        return found;
    }

    void invoke(const c10::OperatorHandle& op, const Stack& arguments) {
        at::AutoDispatchBelowADInplaceOrView unseen;
        Stack stack = values(arguments);
        op.callBoxed(stack);
        slot() = std::move(stack[0]).toTensor();
    }

    void encode(TensorMap& map) {
        Word start = address(), rows = size(), shape[] = {size(), rows}, row_stride = size(), itemsize = next();
        Word row_bytes = row_stride * itemsize, type = next(), swizzle = next();
        unsigned box_rows = next(), box[] = {unsigned(next()), box_rows}, steps[] = {1, 1};
        check(driver->encode(&map, type, 2, (void*)start, shape, &row_bytes, box, steps, 0, swizzle, 2, 0));
        // Drivers up to CUDA 13.1 set a bit that makes TMA read past a small tensor. CUTLASS and Triton clear it too.
        if (driver->version <= 13010 && (rows - 1) * row_bytes + shape[0] * itemsize < 128 << 10) map.words[1] &= ~(1ull << 21);
    }

    void launch(void* stream) {
        void *function = (void*)next(), *parameters[MOST_PARAMETERS];
        Word programs = size(), threads = next(), own_bytes = next(), extra_bytes = size(), pdl = next();
        Word words[MOST_PARAMETERS];  // a 32-bit parameter is read from the low half
        TensorMap maps[MOST_TENSOR_MAPS], *map = maps;
        for (Word k = 0, count = next(); k < count; k++) {
            Word tag = next();
            if (tag == TENSOR_MAP) encode(*map), parameters[k] = map++;
            else if (tag == REAL) parameters[k] = &(words[k] = std::bit_cast<uint32_t>(float(real())));
            else parameters[k] = &(words[k] = tag == REGISTER ? size() : tag == ADDRESS ? address() : next());
        }
        TORCH_CHECK(programs <= INT32_MAX, "flag_gems cannot launch ", programs, " programs at once");
        LaunchAttribute serialization{6, {1}};  // CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        LaunchConfig config{{unsigned(programs), 1, 1}, {unsigned(threads), 1, 1}, unsigned(own_bytes + extra_bytes),
                            stream, &serialization, unsigned(pdl)};
        if (programs) check(driver->launch(&config, function, parameters, nullptr));
    }
};

struct Plan {
    std::string key;
    std::vector<Word> words;
};

// Python's kernel for flag_gems::call_back. It is never freed, and neither is an entry: a call may come at exit.
const c10::SafeKernelFunction* call_back_kernel;

struct Silence : c10::WarningHandler {
    void process(const c10::Warning&) override {}
};

struct Entry final : c10::OperatorKernel {
    c10::OperatorHandle op;
    DispatchKey key;
    Word number, layouts;  // unless `layouts` is 0, a call passes beneath if no tensor has a layout among its bits
    bool has_derivative;   // Python takes the calls that need one; without a plan, the others pass beneath
    const volatile Word *on, *counts_refusals;
    PyObject* logger;  // null if Python takes all its calls
    c10::KernelFunction self;
    std::atomic<const c10::SafeKernelFunction*> beneath{nullptr};  // never freed, since a thread may be inside it
    std::optional<c10::RegistrationHandleRAII> registration;
    std::mutex mutex;
    std::vector<std::shared_ptr<const Plan>> plans;  // the most recently used first
    std::atomic<int> silent_backward{-1};

    explicit Entry(c10::OperatorHandle op) : op(op) {}

    void operator()(const c10::OperatorHandle&, DispatchKeySet keys, Stack* stack) {
        // The stack may hold a caller's values beneath the arguments.
        size_t count = op.schema().arguments().size();
        Word setting = Py_IsInitialized() ? *on : OFF;  // PyTorch cannot take a tensor from a Python that is ending
        auto is_concerned = [&](const IValue& item) { return item.isTensor() && layouts >> int(item.toTensor().layout()) & 1; };
        if (layouts && std::none_of(stack->end() - count, stack->end(), is_concerned)) setting = OFF;
        if (setting != OFF && has_derivative) {
            auto needs_one = [](const IValue& item) { return item.isTensor() && is_tracked(item.toTensor()); };
            setting = std::any_of(stack->end() - count, stack->end(), needs_one) ? IN_PYTHON : logger ? setting : OFF;
        }
        if (setting != OFF && stack->size() > count) {
            Stack own = torch::jit::pop(*stack, count);
            (*this)(op, keys, &own);
            return void(stack->insert(stack->end(), own.begin(), own.end()));
        }
        Ending ending = setting == OFF ? REFUSAL : setting == ON && logger && !logs() ? RETRY : PYTHON;
        while (ending == RETRY) ending = run(*stack);
        if (ending == RESULTS) return;
        if (ending == PYTHON) {
            auto results = call_back(keys, *stack, IValue());
            if (!results.empty()) return stack->assign(results.begin(), results.end());
        }
        pass_beneath(keys, stack);
    }

    void pass_beneath(DispatchKeySet keys, Stack* stack, bool may_renew = true) {
        auto* kernel = beneath.load();
        TORCH_CHECK_NOT_IMPLEMENTED(kernel, "Could not run '", op.operator_name(), "' with arguments from the '", key, "' backend.");
        size_t size = stack->size();
        try {
            return kernel->callBoxed(op, keys, stack);
        } catch (const c10::Error& error) {
            if (!may_renew || stack->size() != size || !error.msg().starts_with("SafeKernelFunction has been invalidated")) throw;
        }
        // That override has been removed. The dispatcher shows only its topmost kernel, so this one must make way.
        if (beneath == kernel) {
            if (Py_IsInitialized()) call_back(keys, {}, IValue());
            else registration.reset(), look_beneath();
        }
        pass_beneath(keys, stack, false);
    }

    void look_beneath() {
        bool is_there = op.hasComputedKernelForDispatchKey(key);
        beneath = is_there ? new auto(op.getComputedKernelForDispatchKey(key)) : nullptr;
    }

    std::vector<Tensor> call_back(DispatchKeySet keys, const Stack& arguments, IValue inputs) {
        c10::impl::GenericList list(c10::AnyType::get());
        for (const IValue& item : arguments) list.push_back(item);
        Stack stack{number, Word(keys.raw_repr()), std::move(list), std::move(inputs)};
        call_back_kernel->callBoxed(call_back_kernel->opHandle(), keys, &stack);
        return stack[0].toTensorVector();
    }

    // Whether the operator's DEBUG line is wanted. A backward pass asks once, since its thread would wait for the GIL.
    bool logs() {
        int backward = torch::autograd::get_current_graph_task_id();
        if (backward >= 0 && backward == silent_backward) return false;
        auto state = PyGILState_Ensure();
        static PyObject *level_name = PyUnicode_InternFromString("level"), *parent_name = PyUnicode_InternFromString("parent");
        long level = 0;
        for (PyObject* asked = logger; !level && asked && asked != Py_None;) {
            PyObject* found = PyObject_GetAttr(asked, level_name);
            level = found ? PyLong_AsLong(found) : -1;
            Py_XDECREF(found);
            if (!level) Py_XDECREF(asked = PyObject_GetAttr(asked, parent_name));  // its child keeps it alive
        }
        PyObject* answer = level <= 10 ? PyObject_CallMethod(logger, "isEnabledFor", "i", 10) : nullptr;  // it may be disabled
        bool is_wanted = answer == Py_True;
        Py_XDECREF(answer);
        PyErr_Clear();
        PyGILState_Release(state);
        if (!is_wanted) silent_backward = backward;
        return is_wanted;
    }

    std::shared_ptr<const Plan> find(Reader& reader) {
        std::string_view wanted(reader.call.key.data(), reader.call.key.size());
        std::lock_guard lock(mutex);
        for (auto plan = plans.begin(); plan != plans.end(); plan++) {
            if ((*plan)->key != wanted || (reader.at = (*plan)->words.data(), !reader.guards_hold())) continue;
            std::rotate(plans.begin(), plan, plan + 1);
            return plans.front();
        }
        return nullptr;
    }

    void learn(const Call& call, const Stack& stack) {
        Tensor words = call_back({}, stack, c10::IntArrayRef(call.registers, call.inputs))[0];
        auto* first = static_cast<const Word*>(words.const_data_ptr());
        std::lock_guard lock(mutex);
        if (plans.size() == MOST_PLANS) plans.pop_back();
        plans.emplace(plans.begin(), new Plan{{call.key.begin(), call.key.end()}, {first, first + words.numel()}});
    }

    // Leaves the results, or the arguments to retry with, on the stack.
    Ending run(Stack& stack) {
        Call call;
        call.takes_coo = c10::toFunctionalityKey(key) == DispatchKey::Sparse;
        if (!call.describe(stack)) return PYTHON;
        Reader reader{nullptr, call};
        auto plan = find(reader);
        if (!plan && (learn(call, stack), !(plan = find(reader)))) return PYTHON;
        auto ending = Ending(reader.next());
        auto* counter = (Word*)reader.next();
        if (ending == PYTHON || (ending == REFUSAL && counter && !*counts_refusals)) return PYTHON;
        if (ending != REFUSAL) {
            c10::Device device = reader.device();
            c10::DeviceGuard guard(device);
            void *context = nullptr, *stream = nullptr;
            if (reader.next()) {  // it launches; a new thread has no CUDA context until Triton gives it one
                if (driver->current_context(&context) || !context || driver->current_stream(device.index(), &stream))
                    return PYTHON;
            }
            call.slots.resize(reader.next());
            for (Word left = reader.next(); left; left--) reader.allocate();
            for (Word left = reader.next(); left; left--) {
                if (auto* invoked = (const c10::OperatorHandle*)reader.next()) reader.invoke(*invoked, stack);
                else reader.launch(stream);
            }
            for (Word left = reader.next(); left; left--)
                if (Tensor& written = reader.slot(); !written.is_inference()) written.unsafeGetTensorImpl()->bump_version();
            stack = reader.values(stack);
        }
        if (counter) __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED);
        return ending;
    }
};

auto& entries = *new std::vector<Entry*>;
}  // namespace

#pragma GCC visibility push(default)
extern "C" {
const c10::OperatorHandle* find_operator(const char* name, const char* overload) {
    return new auto(c10::Dispatcher::singleton().findSchemaOrThrow(name, overload));
}

void keep_call_back() {
    call_back_kernel = new auto(find_operator("flag_gems::call_back", "")->getComputedKernelForDispatchKey(DispatchKey::CPU));
}

void set_driver(const Driver* functions) { driver = functions; }

// One without `on` is a fallthrough. Its calls back carry its number.
Entry* new_entry(const c10::OperatorHandle* op, int key, const Word* on, const Word* counts_refusals, PyObject* logger,
                 int number, int layouts, int has_derivative) {
    auto* entry = new Entry(*op);
    entry->key = DispatchKey(key), entry->number = number, entry->layouts = layouts, entry->has_derivative = has_derivative;
    entry->on = on, entry->counts_refusals = counts_refusals, entry->logger = logger == Py_None ? nullptr : logger;
    entry->self = on ? c10::KernelFunction::makeFromBoxedFunctor(std::unique_ptr<Entry>(entry)) : c10::KernelFunction::makeFallthrough();
    return entries.emplace_back(entry);
}

// Skips those that are attached.
void attach(Entry** wanted, int count) {
    Silence silence;  // about overriding a kernel
    c10::WarningUtils::WarningHandlerGuard guard(&silence);
    // All are read first, because a composite's backend kernel also changes its autograd entry.
    for (Entry* entry : c10::ArrayRef(wanted, count))
        if (!entry->registration && entry->on) entry->look_beneath();
    for (Entry* entry : c10::ArrayRef(wanted, count))
        if (!entry->registration)
            entry->registration = c10::Dispatcher::singleton().registerImpl(entry->op.operator_name(), entry->key, entry->self, {}, nullptr, "flag_gems");
}

void detach(Entry* entry) { entry->registration.reset(); }

// Returns how many there were.
int forget_plans() {
    int count = 0;
    for (Entry* entry : entries) {
        std::lock_guard lock(entry->mutex);
        count += std::exchange(entry->plans, {}).size();
    }
    return count;
}
}
