//! What Rust cannot say directly to the BPF machine and its verifier.

use core::arch::asm;
use core::ffi::c_void;

use aya_ebpf::helpers::generated::{bpf_ktime_get_coarse_ns, bpf_loop, bpf_map_lookup_elem};
use aya_ebpf::maps::{Array, PerCpuArray};

/// Hides a value from the optimiser, so that a bounds check on it stays where the verifier needs it.
///
/// The JIT drops the move. An empty template would give line information that the kernel refuses.
#[inline(always)]
pub fn opaque(mut value: u64) -> u64 {
    // SAFETY: the instruction changes nothing.
    unsafe { asm!("{0} = {0}", inout(reg) value, options(nomem, nostack)) };
    value
}

/// Hides the contents of read-only data, which the loader replaces, from the optimiser.
#[inline(always)]
pub fn patched<T>(data: &'static T) -> &'static T {
    let mut pointer = core::ptr::from_ref(data);
    // SAFETY: the instruction changes nothing, so the pointer is still `data`.
    unsafe {
        asm!("{0} = {0}", inout(reg) pointer, options(pure, readonly, nostack));
        &*pointer
    }
}

/// Indexes with a check that the verifier can follow.
#[inline(always)]
pub fn item<T, const N: usize>(items: &[T; N], index: u32) -> Option<&T> {
    items.get(opaque(index.into()) as usize)
}

/// Copies a word at a time. An assignment between two maps becomes a `memmove` of single bytes.
#[inline(always)]
pub fn copy<T: bytemuck::Pod>(to: &mut T, from: &T) {
    const { assert!(align_of::<T>() == align_of::<u64>()) };
    let to: &mut [u64] = bytemuck::cast_slice_mut(core::slice::from_mut(to));
    let from: &[u64] = bytemuck::cast_slice(core::slice::from_ref(from));
    to.iter_mut().zip(from).for_each(|(to, from)| *to = opaque(*from));
}

/// Starts to bring a value into the cache. Nothing waits for the load.
#[inline(always)]
pub fn prefetch<T: Copy>(value: &T) {
    // SAFETY: the pointer is a reference.
    unsafe { core::ptr::from_ref(value).read_volatile() };
}

#[inline(always)]
pub fn nanoseconds() -> u64 {
    // SAFETY: the helper takes no argument.
    unsafe { bpf_ktime_get_coarse_ns() }
}

/// A word of a map that other CPUs change too.
#[derive(Clone, Copy)]
pub struct Shared(*mut u64);

impl Shared {
    #[inline(always)]
    pub fn new(word: &mut u64) -> Self {
        Self(word)
    }

    #[inline(always)]
    pub fn load(self) -> u64 {
        // SAFETY: the pointer came from a reference into a map, which outlives the program's run.
        unsafe { self.0.read_volatile() }
    }

    /// Stores `new` if the word is still `old`, with full ordering.
    #[inline(always)]
    pub fn replace(self, old: u64, new: u64) -> bool {
        let found: u64;
        // SAFETY: as for `load`; the instruction touches that word and r0 only.
        unsafe {
            asm!(
                "r0 = cmpxchg_64({word} + 0, r0, {new})",
                word = in(reg) self.0, new = in(reg) new, inout("r0") old => found, options(nostack),
            );
        }
        found == old
    }

    /// Adds, wrapping, and returns what was there.
    #[inline(always)]
    pub fn fetch_add(self, mut value: u64) -> u64 {
        // SAFETY: as for `load`; the instruction touches that word and `value` only.
        unsafe {
            asm!(
                "{value} = atomic_fetch_add((u64 *)({word} + 0), {value})",
                word = in(reg) self.0, value = inout(reg) value, options(nostack),
            );
        }
        value
    }

    #[inline(always)]
    pub fn subtract(self, value: u64) {
        self.fetch_add(value.wrapping_neg());
    }
}

/// Writable access to an array's entries, which are plain integers.
pub trait Entries<T> {
    fn entry(&self, index: u32) -> Option<&'static mut T>;
}

macro_rules! entries {
    ($($map:ident),+) => {$(
        impl<T: bytemuck::Pod> Entries<T> for $map<T> {
            #[inline(always)]
            fn entry(&self, index: u32) -> Option<&'static mut T> {
                // SAFETY: an array's entries live as long as the program, and any bits are a valid
                // `T`. Words that CPUs race for are reached through `Shared`.
                self.get_ptr_mut(index).map(|entry| unsafe { &mut *entry })
            }
        }
    )+};
}

entries!(Array, PerCpuArray);

/// The entry for an index that is in memory already. [`Entries::entry`] would pass it through the
/// stack, and the packet would wait for that.
#[inline(always)]
pub fn entry_named_by<T: bytemuck::Pod>(map: &Array<T>, index: &u32) -> Option<&'static T> {
    let (map, index) = (core::ptr::from_ref(map).cast_mut(), core::ptr::from_ref(index));
    // SAFETY: an `Array` is its definition, which names the map, and its keys are `u32`. The entry
    // is valid as in `entry`.
    unsafe { bpf_map_lookup_elem(map.cast(), index.cast()).cast::<T>().as_ref() }
}

/// What a step of [`repeat`] returns.
pub const GO_ON: u32 = 0;
pub const STOP: u32 = 1;

/// Calls `step` up to `count` times. The verifier walks it once, not `count` times.
#[inline(always)]
pub fn repeat<F: FnMut(u32) -> u32>(count: u32, mut step: F) {
    extern "C" fn call<F: FnMut(u32) -> u32>(index: u32, step: *mut F) -> u64 {
        // SAFETY: `repeat` passes its own `step`, which outlives the loop.
        opaque(unsafe { (*step)(index) }.into()) & 1
    }
    let callback = call::<F> as *mut c_void;
    // SAFETY: the callback has the signature that the helper expects, and its context is `step`.
    unsafe { bpf_loop(count, callback, (&raw mut step).cast(), 0) };
}

/// Defines a function that the verifier checks once, on its own, instead of at every call.
///
/// Such a function takes integers, after at most one reference to a struct of integers, and
/// returns a `u32`. `$symbol` is its name in the object, which must be unique there.
#[macro_export]
macro_rules! subprogram {
    ($(#[$doc:meta])* $vis:vis fn $name:ident as $symbol:ident(
        $state:ident: &mut $kind:ty $(, $argument:ident: $type:ty)* $(,)?
    ) -> u32 $body:block) => {
        $(#[$doc])*
        #[inline(always)]
        $vis fn $name($state: &mut $kind $(, $argument: $type)*) -> u32 {
            #[unsafe(no_mangle)]
            #[inline(never)]
            extern "C" fn $symbol($state: *mut $kind $(, $argument: $type)*) -> u32 {
                // SAFETY: the only caller passes a reference. The verifier demands the test.
                let Some($state) = (unsafe { $state.as_mut() }) else { return 0 };
                $body
            }
            $symbol($state $(, $argument)*)
        }
    };
    ($(#[$doc:meta])* $vis:vis fn $name:ident as $symbol:ident(
        $($argument:ident: $type:ty),* $(,)?
    ) -> u32 $body:block) => {
        $(#[$doc])*
        #[inline(always)]
        $vis fn $name($($argument: $type),*) -> u32 {
            #[unsafe(no_mangle)]
            #[inline(never)]
            extern "C" fn $symbol($($argument: $type),*) -> u32 $body
            $symbol($($argument),*)
        }
    };
}
