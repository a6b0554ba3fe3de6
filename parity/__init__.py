"""The gate, which holds the kernels to the oracle, and the benchmark that stands behind it.

What is run
    cases/                 every case by name, and a module for each kind of case; start here
    samples                their random weights and inputs
    variants, inventory    Hopper's kernels or the portable ones; all that a card may compile

How it is judged
    bounds, metric         every bound; a tensor's error
    whole_model            the loss and the gradients against the oracle's
    replay, snapshot       each op against its reference, on the inputs that it really received
    sampling               the entries that are checked of an op too large for the oracle
    references/, rounded/  each op from the oracle's ops; rounded where its kernel rounds

How it is reported
    results, kinds         a case's checks, by kind
    culprit                the first thing that went wrong
    sites, layers          a call's place in its step and its model
    position, damage       where in a tensor the error lies
    printing, page/        on a terminal; as HTML

Who runs it
    gate, preflight        `gradgate parity`; the short gate before training
    fuzz/, planted/        `gradgate fuzz`; `gradgate parity --planted`
    foreign/               `gradgate check`, for other people's kernels
    bench/, peers/         `gradgate bench`, and the implementations that it times beside ours
"""
