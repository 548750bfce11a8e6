//! Losses over classes, with PyTorch's weights, smoothing and ignored labels.

use croton_graph::{
    Expr, Operand, Result, ensure,
    ops::{CompareOp, Indexing, ReduceOp, UnaryOp},
    show_shape,
};

use super::{
    axes::move_axes,
    class_loss::class_losses,
    compare,
    indexing::positions,
    log_softmax,
    loss::{reduced, weighted},
    reduction::in_float,
    resolve_axis,
};
use crate::{Term, registry::define_ops, term::to_float};

/// How each label counts.
struct Weighting {
    ignored: Option<i64>,
    /// One for each class.
    weight: Option<Expr>,
    /// The share of each label's probability that goes to all classes evenly.
    smoothing: f64,
}

fn class_axis(op: &str, scores: &Expr, axis: Option<i64>) -> Result<usize> {
    ensure!(
        axis.is_some() || scores.rank() <= 2,
        Shape,
        "{op} needs `axis=` to tell which axis of {} holds the classes",
        show_shape(scores.shape())
    );
    resolve_axis(axis.unwrap_or(-1), scores.rank())
}

/// `scores` with the classes last, once the labels are found to fit the other axes.
fn classes_last(op: &str, scores: &Expr, labels: &Expr, axis: usize) -> Result<Expr> {
    let last = scores.rank() - 1;
    let moved = move_axes(scores, &[axis], &[last])?;
    let expected = &moved.shape()[..last];
    let mut lengths = labels.shape().iter().zip(expected);
    ensure!(
        labels.rank() == last && lengths.all(|(a, b)| a.may_equal(b)),
        Shape,
        "{op} needs labels of shape {} for logits of shape {}, but got {}",
        show_shape(expected),
        show_shape(scores.shape()),
        show_shape(labels.shape())
    );
    Ok(moved)
}

/// The elements of the last axis at `labels`.
fn picked(table: &Expr, labels: &Expr) -> Result<Expr> {
    let (batch_axes, wraps) = (table.rank() - 1, false);
    table.gather(labels, Indexing { batch_axes, wraps })
}

impl Weighting {
    fn weight_for(&self, op: &str, log_p: &Expr, axis: usize) -> Result<Option<Expr>> {
        let Some(weight) = &self.weight else {
            return Ok(None);
        };
        let classes = &log_p.shape()[axis];
        ensure!(
            matches!(weight.shape(), [len] if len.may_equal(classes)),
            Shape,
            "{op} needs a weight for each of {classes} classes, but got {}",
            weight.ty()
        );
        weight.cast(log_p.dtype()).map(Some)
    }

    fn of_probabilities(&self, log_p: &Expr, target: &Expr, axis: usize) -> Result<Expr> {
        ensure!(
            self.ignored.is_none(),
            DType,
            "`ignore_index` needs classes as labels, but got {}",
            target.dtype()
        );
        let mut target = target.cast(log_p.dtype())?;
        if self.smoothing > 0.0 {
            let even = self.even_share(log_p, axis)?.broadcast_to(target.shape())?;
            target = target.mul(1.0 - self.smoothing)?.add(even)?;
        }
        if let Some(weight) = self.weight_for("cross_entropy", log_p, axis)? {
            let others = Vec::from_iter((0..log_p.rank()).filter(|&other| other != axis));
            target = target.mul(weight.unreduce(&others, target.shape())?)?;
        }
        let terms = weighted(log_p, &target)?;
        terms.reduce(ReduceOp::Sum, &[axis])?.unary(UnaryOp::Neg)
    }

    /// What smoothing gives each class.
    fn even_share(&self, log_p: &Expr, axis: usize) -> Result<Expr> {
        let (dtype, classes) = (log_p.dtype(), log_p.shape()[axis].clone());
        let classes = Expr::length(classes)?.cast(dtype.for_sums())?;
        self.smoothing.beside(&classes)?.div(classes)?.cast(dtype)
    }

    /// The classes are on the last axis of `log_p`. `loss_of` gives each label's plain loss, and a
    /// mean is over the weights of the labels that count.
    fn of_classes(
        &self,
        op: &str,
        [log_p, labels]: [&Expr; 2],
        loss_of: impl FnOnce(&Expr) -> Result<Expr>,
        reduction: &str,
    ) -> Result<Expr> {
        let last = log_p.rank() - 1;
        let mut picks = positions(op, labels)?;
        let mut counts = None;
        if let Some(ignored) = self.ignored {
            let counted = compare(CompareOp::Ne, &labels.into(), &Term::Int(ignored))?.expr()?;
            (picks, counts) = (counted.select(picks, 0.0)?, Some(counted));
        }
        let counted = |x: Expr| match &counts {
            Some(counts) => counts.select(x, 0.0),
            None => Ok(x),
        };
        let weight = self.weight_for(op, log_p, last)?;
        let own_weights = weight.as_ref().map(|weight| picked(weight, &picks));
        let own_weights = own_weights.transpose()?;
        let mut losses = loss_of(&picks)?;
        if let Some(own_weights) = &own_weights {
            losses = weighted(&losses, own_weights)?;
        }
        if self.smoothing > 0.0 {
            let terms = match &weight {
                Some(weight) => weighted(log_p, &weight.broadcast_to(log_p.shape())?)?,
                None => log_p.clone(),
            };
            let even = self.even_share(log_p, last)?.broadcast_to(losses.shape())?;
            let spread = terms.reduce(ReduceOp::Sum, &[last])?.mul(even)?;
            losses = losses.mul(1.0 - self.smoothing)?.sub(spread)?;
        }
        let losses = counted(losses)?;
        let shares = own_weights.map(counted).transpose()?.or(counts.clone());
        let Some(shares) = shares.filter(|_| reduction == "mean") else {
            return reduced(losses, reduction);
        };
        let total = reduced(shares.cast(shares.dtype().for_sums())?, "sum")?;
        let total = total.compare(CompareOp::Ne, 0.0)?.select(&total, 1.0)?;
        in_float(&losses, |losses| {
            reduced(losses.clone(), "sum")?.div(total.cast(losses.dtype())?)
        })
    }

    /// `labels` are classes, or probabilities in the shape of `logits`.
    fn cross_entropy(
        &self,
        logits: &Expr,
        labels: &Expr,
        axis: Option<i64>,
        reduction: &str,
    ) -> Result<Expr> {
        let (op, smoothing) = ("cross_entropy", self.smoothing);
        ensure!(
            (0.0..=1.0).contains(&smoothing),
            Value,
            "`label_smoothing` is from 0 to 1, not {smoothing}"
        );
        let axis = class_axis(op, logits, axis)?;
        if labels.dtype().is_float() && labels.shape() == logits.shape() {
            let log_p = log_softmax(logits, axis as i64)?;
            return reduced(self.of_probabilities(&log_p, labels, axis)?, reduction);
        }
        let logits = classes_last(op, logits, labels, axis)?;
        let loss_of = |labels: &Expr| class_losses(&logits, labels);
        self.of_classes(op, [&log_softmax(&logits, -1)?, labels], loss_of, reduction)
    }

    fn nll_loss(
        &self,
        log_p: &Expr,
        labels: &Expr,
        axis: Option<i64>,
        reduction: &str,
    ) -> Result<Expr> {
        let op = "nll_loss";
        let log_p = to_float(&classes_last(
            op,
            log_p,
            labels,
            class_axis(op, log_p, axis)?,
        )?)?;
        let loss_of = |labels: &Expr| picked(&log_p, labels)?.unary(UnaryOp::Neg);
        self.of_classes(op, [&log_p, labels], loss_of, reduction)
    }
}

define_ops! {
    /// Minus the log of the probability that `softmax(logits)` gives each label: one loss for each,
    /// unless `reduction` is `"mean"` or `"sum"`. Labels are classes from 0, or probabilities shaped
    /// like the logits. Above rank 2 it needs `axis`. A label that equals `ignore_index` has a loss
    /// of 0, and `"mean"` leaves it out; the mean of none is 0. `weight` has a factor for each class,
    /// and the mean over classes as labels then divides by their weights. `label_smoothing` is the
    /// share of each label that is spread over all classes.
    cross_entropy(
        logits: Expr,
        labels: Expr,
        axis: Option<i64> = None,
        reduction: String = "none",
        ignore_index: Option<i64> = None,
        weight: Option<Expr> = None,
        label_smoothing: f64 = 0.0
    ) => Weighting { ignored: ignore_index, weight, smoothing: label_smoothing }
        .cross_entropy(&logits, &labels, axis, &reduction);
    /// `cross_entropy` of classes, from log-probabilities in place of logits. It takes the mean.
    nll_loss(
        input: Expr,
        labels: Expr,
        axis: Option<i64> = None,
        reduction: String = "mean",
        ignore_index: Option<i64> = None,
        weight: Option<Expr> = None
    ) => Weighting { ignored: ignore_index, weight, smoothing: 0.0 }
        .nll_loss(&input, &labels, axis, &reduction);
}
