//! Chooses the vector width at run time, and compiles a loop once for each.

use std::{env, fmt, str::FromStr};

use croton_graph::{Error, Result, error};

/// A set of vector instructions. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Simd {
    /// Whatever the compiler's target guarantees.
    Scalar,
    Avx2,
    Avx512,
}

impl Simd {
    pub const ALL: [Self; 3] = [Self::Scalar, Self::Avx2, Self::Avx512];

    /// The widest that this processor has.
    pub fn widest() -> Self {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::is_x86_feature_detected as has;
            if has!("avx2") && has!("fma") && has!("popcnt") {
                let avx512 =
                    has!("avx512f") && has!("avx512bw") && has!("avx512dq") && has!("avx512vl");
                return if avx512 { Self::Avx512 } else { Self::Avx2 };
            }
        }
        Self::Scalar
    }

    pub(crate) fn cap_from_environment() -> Result<Self> {
        match env::var_os("CROTON_SIMD").filter(|name| !name.is_empty()) {
            Some(name) => {
                name.to_string_lossy().parse().map_err(|error: Error| error.within("CROTON_SIMD"))
            }
            None => Ok(Self::Avx512),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalar",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
        }
    }

    /// The loop, compiled for this width or the widest that it asks for.
    pub(super) fn compile<L: Loop>(self) -> LoopFn<L::Args> {
        #[cfg(target_arch = "x86_64")]
        {
            // The constant conditions keep unwanted copies from being compiled at all.
            if const { matches!(L::WIDEST, Self::Avx512) } {
                if self == Self::Avx512 {
                    return L::avx512;
                }
            } else if const { matches!(L::WIDEST, Self::Scalar) } {
                return L::portable;
            }
            if self >= Self::Avx2 {
                return L::avx2;
            }
        }
        L::portable
    }
}

impl fmt::Display for Simd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Simd {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let known = Self::ALL.into_iter().find(|simd| simd.name() == name);
        known.ok_or_else(|| {
            error!(Value, "there is no SIMD level `{name}`; use scalar, avx2 or avx512")
        })
    }
}

/// A compiled [`Loop`]. To call it, keep that loop's contract, on a processor that has its width.
pub(super) type LoopFn<Args> = unsafe fn(&Args);

/// An inner loop. Its `run` is `#[inline(always)]`, so that it takes on its caller's instructions.
pub(super) trait Loop {
    type Args;
    /// Wider copies would cost compile time and gain little.
    const WIDEST: Simd = Simd::Avx512;

    /// # Safety
    /// The pointers in `args` must be as its type describes them.
    unsafe fn run(args: &Self::Args);

    // As methods, these are compiled with each loop's own module, not all in one large unit.

    unsafe fn portable(args: &Self::Args) {
        // SAFETY: the contract of `LoopFn`.
        unsafe { Self::run(args) }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma,popcnt")]
    unsafe fn avx2(args: &Self::Args) {
        // SAFETY: the contract of `LoopFn`.
        unsafe { Self::run(args) }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma,popcnt,avx512f,avx512bw,avx512dq,avx512vl")]
    unsafe fn avx512(args: &Self::Args) {
        // SAFETY: the contract of `LoopFn`.
        unsafe { Self::run(args) }
    }
}
