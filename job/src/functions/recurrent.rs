//! Recurrent layers, with PyTorch's gates and variable names, and the batch first.
//!
//! The inputs' part of every step's gates is one product, before the loop.

use croton_graph::{
    DType, Expr, Len, Operand, Result, ensure, error,
    ops::{Loop, Stride, UnaryOp},
    show_shape,
};

use super::{
    full,
    layers::{DTYPE, uniform_variable},
    linalg::{BY_TRANSPOSED, times_matrix},
    relu, sigmoid,
};
use crate::{
    Term, float_dtype,
    model::Model,
    promote,
    registry::{Argument, define_ops},
};

/// Far more than any model stacks, and few enough that their variables are declared at once.
const MOST_LAYERS: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Cell {
    Lstm,
    Gru,
    Tanh,
    Relu,
}

/// Those of one layer, in one direction. Each pair is for the input, and then for the state.
struct Weights {
    matrices: [Expr; 2],
    biases: [Option<Expr>; 2],
    /// An LSTM's projection of its output.
    projection: Option<Expr>,
}

fn affine(x: &Expr, weight: &Expr, bias: Option<&Expr>) -> Result<Expr> {
    times_matrix(x, weight, BY_TRANSPOSED, |product| match bias {
        Some(bias) => product.add(bias.broadcast_to(product.shape())?),
        None => Ok(product),
    })
}

/// `x` in `dtype`, once it is found to have this shape.
fn checked(op: &str, name: &str, x: &Expr, shape: &[&Len], dtype: DType) -> Result<Expr> {
    ensure!(
        x.rank() == shape.len() && x.shape().iter().zip(shape).all(|(a, b)| a.may_equal(b)),
        Shape,
        "{op} needs `{name}` of shape {}, but got {}",
        show_shape(shape),
        show_shape(x.shape())
    );
    x.cast(dtype)
}

fn sequence_shape<'a>(op: &str, x: &'a Expr) -> Result<&'a [Len; 3]> {
    x.shape().try_into().map_err(|_| {
        let ty = x.ty();
        error!(Shape, "{op} needs [batch, time, features], but got {ty}")
    })
}

impl Cell {
    fn name(self) -> &'static str {
        match self {
            Self::Lstm => "an LSTM",
            Self::Gru => "a GRU",
            Self::Tanh | Self::Relu => "an RNN",
        }
    }

    fn gates(self) -> Len {
        Len::new(match self {
            Self::Lstm => 4,
            Self::Gru => 3,
            Self::Tanh | Self::Relu => 1,
        })
    }

    /// The next states, from the input's part of the gates. The first is also the output.
    fn step(
        self,
        given: &Expr,
        states: &[Expr],
        hidden: &Len,
        weights: &Weights,
    ) -> Result<Vec<Expr>> {
        let recurrent = affine(&states[0], &weights.matrices[1], weights.biases[1].as_ref())?;
        let gate = |gates: &Expr, nth: i64| {
            let (axis, start, step) = (1, hidden * &Len::new(nth), 1);
            gates.slice(Stride { axis, start, step }, hidden.clone())
        };
        let both = |nth: i64| gate(given, nth)?.add(gate(&recurrent, nth)?);
        Ok(match self {
            Self::Tanh => vec![given.add(&recurrent)?.unary(UnaryOp::Tanh)?],
            Self::Relu => vec![relu(&given.add(&recurrent)?)?],
            Self::Gru => {
                let (reset, update) = (sigmoid(&both(0)?)?, sigmoid(&both(1)?)?);
                let new = gate(given, 2)?.add(reset.mul(gate(&recurrent, 2)?)?)?;
                let new = new.unary(UnaryOp::Tanh)?;
                let renewed = 1.0.beside(&update)?.sub(&update)?.mul(new)?;
                vec![renewed.add(update.mul(&states[0])?)?]
            }
            Self::Lstm => {
                let gates = given.add(&recurrent)?;
                let [input, forget, output] = [0, 1, 3].map(|nth| sigmoid(&gate(&gates, nth)?));
                let new = input?.mul(gate(&gates, 2)?.unary(UnaryOp::Tanh)?)?;
                let memory = forget?.mul(&states[1])?.add(new)?;
                let mut output = output?.mul(memory.unary(UnaryOp::Tanh)?)?;
                if let Some(projection) = &weights.projection {
                    output = affine(&output, projection, None)?;
                }
                vec![output, memory]
            }
        })
    }

    /// Gives every step's output, and then the last states. A state that is not given starts at zero.
    fn run(
        self,
        x: &Expr,
        firsts: &[Option<Expr>],
        given: &Weights,
        reverse: bool,
    ) -> Result<Vec<Expr>> {
        let (op, [from_input, from_state]) = (self.name(), &given.matrices);
        let [batch, time, features] = sequence_shape(op, x)?;
        let sides = from_state.shape().first().zip(from_state.shape().last());
        let sides =
            sides.and_then(|(all, width)| Some((all, all.exact_div(&self.gates())?, width)));
        let (all, hidden, width) = sides.ok_or_else(|| {
            let (gates, ty) = (self.gates(), from_state.ty());
            error!(
                Shape,
                "{op} needs `weight_hh` of shape [{gates} * hidden, hidden], but got {ty}"
            )
        })?;
        let dtype = float_dtype(promote(&[
            &x.into(),
            &from_input.into(),
            &from_state.into(),
        ]));
        let wide = dtype.for_sums();
        let optional = |name, x: &Option<Expr>, shape: &[&Len]| {
            x.as_ref()
                .map(|x| checked(op, name, x, shape, wide))
                .transpose()
        };
        let projection = optional("weight_hr", &given.projection, &[width, &hidden])?;
        let width = if projection.is_some() { width } else { &hidden };
        let weights = Weights {
            matrices: [
                checked(op, "weight_ih", from_input, &[all, features], wide)?,
                checked(op, "weight_hh", from_state, &[all, width], wide)?,
            ],
            biases: [
                optional("bias_ih", &given.biases[0], &[all])?,
                optional("bias_hh", &given.biases[1], &[all])?,
            ],
            projection,
        };
        let gates = affine(
            &x.cast(wide)?,
            &weights.matrices[0],
            weights.biases[0].as_ref(),
        )?;

        let (mut steps, mut states) = (Loop::new(time.clone(), reverse)?, Vec::new());
        for (first, (name, len)) in firsts.iter().zip([("h0", width), ("c0", &hidden)]) {
            let zeros = || full(&[batch.clone(), len.clone()], &Term::Int(0), Some(wide));
            let first = optional(name, first, &[batch, len])?.map_or_else(zeros, Ok)?;
            states.push(steps.carry(&first)?);
        }
        let gates = steps.slice(&gates.permute(&[1, 0, 2])?)?;
        let next = self.step(&gates, &states, &hidden, &weights)?;
        let mut results = steps.finish(&next, &next[..1])?;
        results.rotate_right(1);
        results[0] = results[0].permute(&[1, 0, 2])?;
        results.iter().map(|result| result.cast(dtype)).collect()
    }

    fn declare(
        self,
        model: &mut Model,
        name_of: &dyn Fn(&str) -> String,
        [features, hidden]: [&Len; 2],
        bias: bool,
    ) -> Result<Weights> {
        let all = &self.gates() * hidden;
        let mut declare =
            |part: &str, shape: &[Len]| uniform_variable(model, &name_of(part), shape, hidden);
        let matrices = [
            declare("weight_ih", &[all.clone(), features.clone()])?,
            declare("weight_hh", &[all.clone(), hidden.clone()])?,
        ];
        let mut optional = |part| {
            bias.then(|| declare(part, std::slice::from_ref(&all)))
                .transpose()
        };
        Ok(Weights {
            matrices,
            biases: [optional("bias_ih")?, optional("bias_hh")?],
            projection: None,
        })
    }

    /// Gives the last layer's outputs, and each last state as `[layers * directions, batch, hidden]`.
    fn stack(
        self,
        (model, name): (&mut Model, &str),
        x: &Expr,
        [hidden, layers]: [usize; 2],
        [bias, bidirectional]: [bool; 2],
    ) -> Result<Argument> {
        ensure!(
            (1..=MOST_LAYERS).contains(&layers),
            Value,
            "`num_layers` is from 1 to {MOST_LAYERS}, not {layers}"
        );
        let firsts = vec![None; if self == Self::Lstm { 2 } else { 1 }];
        let (mut x, mut lasts) = (x.cast(DTYPE)?, vec![Vec::new(); firsts.len()]);
        for layer in 0..layers {
            let sides = [&sequence_shape(self.name(), &x)?[2], &hidden.into()];
            let mut outputs = Vec::new();
            for suffix in &["", "_reverse"][..=usize::from(bidirectional)] {
                let name_of = |part: &str| format!("{name}.{part}_l{layer}{suffix}");
                let weights = self.declare(model, &name_of, sides, bias)?;
                let mut results = self.run(&x, &firsts, &weights, !suffix.is_empty())?;
                outputs.push(results.remove(0));
                for (all, last) in lasts.iter_mut().zip(results) {
                    all.push(last.reshape(&[&[Len::new(1)], last.shape()].concat())?);
                }
            }
            x = Expr::concat(&Vec::from_iter(&outputs), 2)?;
        }
        let lasts = lasts
            .iter()
            .map(|all| Expr::concat(&Vec::from_iter(all), 0));
        Argument::tuple(
            [Ok(x)]
                .into_iter()
                .chain(lasts)
                .collect::<Result<Vec<_>>>()?,
        )
    }
}

define_ops! {
    with context;
    /// An LSTM over `[batch, time, features]`, from states of zero. Three results: each step's output,
    /// and the last `h` and `c`, which are [layers * directions, batch, hidden_size]. Its variables
    /// are PyTorch's: `NAME.weight_ih_l0`, `NAME.bias_hh_l0_reverse` and so on.
    lstm(
        x: Expr, hidden_size: usize, name: String, num_layers: usize = 1, bias: bool = True,
        bidirectional: bool = False
    ) => Cell::Lstm.stack((context.model, &name), &x, [hidden_size, num_layers], [bias, bidirectional]);
    /// As `lstm`, for a GRU. Two results: each step's output, and the last `h`.
    gru(
        x: Expr, hidden_size: usize, name: String, num_layers: usize = 1, bias: bool = True,
        bidirectional: bool = False
    ) => Cell::Gru.stack((context.model, &name), &x, [hidden_size, num_layers], [bias, bidirectional]);
    /// One layer and direction of `lstm`, with any tensors as its weights. Its states are [batch,
    /// hidden], and one that is `None` starts at zero. `weight_hr` projects the output.
    lstm_layer(
        x: Expr, h0: Option<Expr>, c0: Option<Expr>, weight_ih: Expr, weight_hh: Expr,
        bias_ih: Option<Expr> = None, bias_hh: Option<Expr> = None, weight_hr: Option<Expr> = None,
        reverse: bool = False
    ) => {
        let (matrices, biases) = ([weight_ih, weight_hh], [bias_ih, bias_hh]);
        let weights = Weights { matrices, biases, projection: weight_hr };
        Cell::Lstm.run(&x, &[h0, c0], &weights, reverse).and_then(Argument::tuple)
    };
    /// As `lstm_layer`, for a GRU.
    gru_layer(
        x: Expr, h0: Option<Expr>, weight_ih: Expr, weight_hh: Expr, bias_ih: Option<Expr> = None,
        bias_hh: Option<Expr> = None, reverse: bool = False
    ) => {
        let (matrices, biases) = ([weight_ih, weight_hh], [bias_ih, bias_hh]);
        let weights = Weights { matrices, biases, projection: None };
        Cell::Gru.run(&x, &[h0], &weights, reverse).and_then(Argument::tuple)
    };
    /// As `gru_layer`, for a plain recurrent layer with `"tanh"` or `"relu"`.
    rnn_layer(
        x: Expr, h0: Option<Expr>, weight_ih: Expr, weight_hh: Expr, bias_ih: Option<Expr> = None,
        bias_hh: Option<Expr> = None, nonlinearity: String = "tanh", reverse: bool = False
    ) => {
        let (matrices, biases) = ([weight_ih, weight_hh], [bias_ih, bias_hh]);
        let weights = Weights { matrices, biases, projection: None };
        match nonlinearity.as_str() {
            "tanh" => Cell::Tanh.run(&x, &[h0], &weights, reverse),
            "relu" => Cell::Relu.run(&x, &[h0], &weights, reverse),
            other => Err(error!(Value, "`nonlinearity` is \"tanh\" or \"relu\", but got {other:?}")),
        }
        .and_then(Argument::tuple)
    };
}
