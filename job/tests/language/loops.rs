//! `scan` in a job file, and the plans of ops that might gather rows.

use crate::harness::{column, job_text, over, value};

const HORNER: &str = "
def step(state, c):
    total, count = state
    return (total * t + c, count + 1), total
t = array(2.0)
cs = array([1.0, 0.0, 3.0])";

#[test]
fn a_function_is_the_body_of_a_loop() {
    for (expression, expected) in [
        ("scan(step, (0.0, 0), cs)[0]", &[7.0, 3.0][..]),
        ("scan(step, (0.0, 0), cs)[1]", &[0.0, 1.0, 2.0]),
        (
            "scan(step, (0.0, 0), xs=cs, reverse=True)[1]",
            &[6.0, 3.0, 0.0],
        ),
        ("grad(scan(step, (0.0, 0), cs)[0][0], t)", &[4.0]),
        ("grad(scan(step, (0.0, 0), cs)[0][0], cs)", &[4.0, 2.0, 1.0]),
    ] {
        assert_eq!(
            value(HORNER, expression).to_vec::<f64>(),
            expected,
            "{expression}"
        );
    }
}

#[test]
fn a_loop_may_go_over_the_rows_of_a_batch() {
    let graph = "def step(best, x):\n    return maximum(best, x), best\nlast, before = scan(step, min(x), x)";
    let outcome = over(&[1.0, 5.0, 2.0, 7.0], graph, "accumulate.s = 'sum(before)'");
    outcome.assert_close("d.s", &[12.0], 0.0);
}

#[test]
fn a_bad_loop_is_refused_with_its_cause() {
    for (call, phrase) in [
        ("scan(stop, 0.0, cs)", "the name of a function first"),
        ("scan(step, (0.0, 0))", "`xs` or `length`"),
        ("scan(step, (0.0, 0), t)", "a first axis"),
        ("scan(step, (0.0, 0), cs, 2)", "runs 2 times"),
        ("scan(step, (0, 0), cs)", "carry 0 of scan starts as int64"),
        ("scan(alone, 0.0, cs)", "must return a pair"),
        ("scan(more, 0.0, cs)", "the structure of the first"),
        (
            "scan(normed, ones([2, 2]), cs)",
            "keep such values in the carry",
        ),
    ] {
        let bodies = "def alone(h, x): return h\ndef more(h, x): return (h, h), x\n\
                      def normed(h, x): return batch_norm(h, 'n'), None";
        let graph = format!("{HORNER}\n{bodies}\ny = {call}");
        let text = job_text(&graph, "accumulate.n = 'count()'");
        let message = column(&[0.0]).compile_with(&text, &[]).unwrap_err().message;
        assert!(message.contains(phrase), "{message}");
    }
}

#[test]
fn no_rows_are_gathered_to_train_through_these_ops() {
    for expression in [
        "lstm(h, 3, 'r', 2, bidirectional=True)[0]",
        "gru(h, 3, 'r')[1]",
        "scan(step, (h[:, 0], 0), h.swapaxes(0, 1))[1]",
        "scan(layer, h, shared(ones([3, 4, 4]), 'ws'))[0]",
        "einsum('tbi,bjt,ij->bt', [h.swapaxes(0, 1), h, h0])",
        "sort(h, 1) + topk(h, 1)[0]",
        "scatter(h, argsort(h) // 2, h) + scatter(h, argsort(h) // 2, h, -1, 'prod')",
        "scatter(h, argsort(h, 1) // 2, h, 1, 'amax')",
        "dynamic_update_slice(h, dynamic_slice(h, 1, 2, 1), 2, 1)",
        "take_along_axis(h, categorical(h)[..., None])",
        "conv3d(h[:, None, None], 2, 1, name='c') + conv_transpose3d(h[:, None, None], 2, 1, name='t')",
        "max_pool3d(h[:, None, None], [1, 2, 2]) + avg_pool1d(h, 2).sum()",
        "interpolate(h, 7, mode='linear') + adaptive_max_pool(h, 7) + adaptive_avg_pool(h, 7)",
        "group_norm(h, 2, 'g') + rms_norm(h, name='n')",
        "cross_entropy(h, argmax(h, -1), -1, 'mean', 1, h0[0], 0.1)",
    ] {
        let graph = format!(
            "h0 = shared(ones([4, 4]))\nh = cast(x, 'float32')[:, None, None] * h0\n\
             def step(state, x):\n    \
                 y = dropout(layer_norm(linear(state[0] + x, 4, 'fc'), name='ln'))\n    \
                 return (y * cast(state[1], 'float32'), state[1] + 1), mean(y)\n\
             def layer(h, w): return tanh(h @ w + w[0]), None\n\
             loss = mean({expression})"
        );
        let text = job_text(
            &graph,
            "batch = 8\nminimize = 'loss'\noptimizer = { kind = 'sgd', lr = 0.1 }",
        );
        let job = column(&[1.0; 8]).compile(&text);
        let (_, gathers) = job.plan(&job.phases[0]).unwrap().exchanges();
        assert_eq!(gathers, 0, "{expression}");
    }
}
