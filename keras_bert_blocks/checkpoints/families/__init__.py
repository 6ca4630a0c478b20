"""How each family names its settings and weights. One table serves reading and writing."""

from keras_bert_blocks.checkpoints.families import deberta, encoders, modernbert, relatives

FAMILIES = {
    "bert": encoders.BERT,
    "albert": encoders.ALBERT,
    "roberta": encoders.ROBERTA,
    "xlm-roberta": encoders.XLM_ROBERTA,
    "distilbert": encoders.DISTILBERT,
    "mobilebert": encoders.MOBILEBERT,
    "gpt2": relatives.GPT2,
    "bart": relatives.BART,
    "xlnet": relatives.XLNET,
    "modernbert": modernbert.MODERNBERT,
    "mpnet": encoders.MPNET,
    "electra": encoders.ELECTRA,
    "camembert": encoders.CAMEMBERT,
    "deberta-v2": deberta.DEBERTA,
}
