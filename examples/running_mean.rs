//! A stateful op: each call gives the mean of all the vectors so far.

use croton::{DType, Result, example_wise_mean, function, input};

fn main() -> Result<()> {
    let v = input("v", DType::Float64, &[None]);
    let running_mean = function(&[&v], &[&example_wise_mean(&v)]).build()?;
    for vector in [[1.0, 10.0], [2.0, 20.0], [6.0, 60.0]] {
        let mean = running_mean.call([vector])?.remove(0);
        println!("after {vector:?} the mean is {:?}", mean.as_slice::<f64>()?);
    }
    Ok(())
}
