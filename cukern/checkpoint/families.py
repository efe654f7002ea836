"""What transformers and diffusers need of a quantized model that its tensors do not show.

Each makes a quantized layer of every `nn.Linear` that is not in the config's list of modules to
skip, and then fails on any tensor that disagrees. tests/checkpoint/test_families.py checks these
tables against the architectures that the two have.
"""

import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

# A tied head has no tensor, but transformers must still be told to skip it.
_TIED_HEADS = ("lm_head", "embed_out", "proj_out", "predictions.decoder", "vocab_projector")
_DETECTOR_HEADS = r"bbox_embed .*\.bbox_embed class_embed .*\.class_embed"

_NEVER_QUANTIZED = {
    # Tied heads
    "bark": ".*lm_heads",
    "biogpt fsmt trocr": "output_projection",
    "bridgetower vilt": "mlm_score.decoder",
    "d_fine dab-detr deformable_detr deimv2 pp_doclayout_v3 rt_detr_v2": _DETECTOR_HEADS,
    "flaubert xlm": "pred_layer.proj",
    "git": "^output$",
    "granite_speech5_ctc": "ctc_head",
    "grounding-dino mm-grounding-dino": _DETECTOR_HEADS,
    "modernbert modernbert-decoder": "decoder",
    "neomme": "unembedding_projection",
    "rwkv": "head",
    "xlnet": "lm_loss",
    # Modules that the library keeps in float32
    "blip-2": "qformer text_projection vision_projection",
    "AutoencoderKLMiniMaxH3Audio": "encoder decoder pre_block",
    "AutoencoderKLPH3Image": "encoder proj_out",
    "Kandinsky5Transformer3DModel Kandinsky6SRTransformer3DModel": "modulation",
    "Kandinsky6Transformer3DModel KandinskyS2VTransformer3DModel": "modulation",
    "MiniMaxH3ImageTransformer2DModel": "proj_in pdd_proj_out",
    "MiniMaxH3Transformer3DModel": "proj_in audio_proj_in audio_proj_out",
    "PAN2Transformer3DModel": "linear",
    "PH3ImageTextConnector": "proj",
    "WanAnimate2Transformer3DModel": "time_projection modulation",
    # Layers whose weight, or its dtype, the model's own code reads
    "gemma3n_text": "correction_coefs prediction_coefs",
    "granite_speech5_encoder": "input_linear",
    "kosmos-2.5 pix2struct switch_transformers": "wo",
    "mamba": "dt_proj",
    "pocket_tts": "audio_latent_proj audio_prompt_proj",
    "reformer": "query_key value",
    "unispeech unispeech-sat wav2vec2 wav2vec2-conformer": "project_q",
    "wavlm": "k_proj out_proj q_proj v_proj",
    # Matrices that are not an nn.Linear's, under names that do not say so
    "ctrl": "transformer.w ^w$",
    "data2vec-audio unispeech-sat wav2vec2 wav2vec2-bert": "kernel objective",
    "wav2vec2-conformer wavlm": "kernel objective",
    "eomt eomt_dinov3 videomt": "^query$",
    "inkling_mm_model": "audio.encoder audio_tower.encoder",
    "lw_detr": "query_feat",
    "mask2former": "queries_features",
    "sam3 sam3_lite_text": "reference_points",
    "wavtokenizer": "norm.scale norm.shift",
    "ConsistencyDecoderVAE MiniMaxMusic3Transformer1DModel": "time_proj",
    "T5FilmDecoder": "position_encoding",
    "WanAnimateTransformer3DModel": "motion_network",
}
"""By `model_type` or diffusers' class: entries of the list of modules to skip."""

# Families that no list of modules can mend: see `Family.obstacle`.
_OWN_LINEAR_CLASS = "falcon ibert RFD4ProteinaTransformer"
_REARRANGED = """
    cohere_asr cohere_asr_v2 deepseek_v4 diffusion_gemma ergo ernie4_5_vl_moe gradium_phonon_tts gte
    hrm_text inkling2_loop_text inkling2_text jev jina_embeddings_v3 kimi_k25 lara_mini liquid_codec
    liquid_codec_decoder llama4_text minimax_m3_vl mistral_large4 molmo2_text molmo3_text
    nemo_speechlm nomic_bert ovis2_5 pe_audio_video pp_doclayout_v4 qianfan_ocr radio rf_detr
    sam3_tracker sam3_tracker_video sapiens2 segformer step3p7 tipsv2_dpt tipsv2_text_model
    tipsv2_vision_model ultrabert unlimited_ocr zamba zamba2
"""
_RENAMED = """
    altclip audio-spectrogram-transformer axk2 bailing_hybrid beit chmv2 cosmos3_edge cosmos3_omni
    csm d_fine deit dinov2 dinov2_with_registers dory dots3_note glm5_next_text hy_v4 hy_v4_vl_text
    hyperclovax_vision_v2 ijepa inkling_mm_model kimi_linear kyutai_speech_to_text lfm3_vl
    llava_onevision1_5_vision lw_detr maskformer minicpm5_moe mistral_large4_text pi0 pi05 pixio
    pp_doclayout_v2 pp_doclayout_v3 qwen2_5_omni rt_detr rt_detr_v2 swin t5gemma2 timesfm2_5 vit
    vit_mae vit_msn vivit
"""

_GPT2_FAMILY = "gpt2 openai-gpt imagegpt decision_transformer clvp"

_ALIASES = {
    r".*\.\d+\.(?=\w+\.\w+$)": "",
    r".*\.(?=layers\.\d)": "",
    r".*language_model\.model\.": "language_model.",
    r"\.vision_model\.": ".",
}
"""transformers renames the parts of many models. These give a layer's likely new ending."""


class Family:
    """The model that a `config.json` describes. Without one, no library's rules apply."""

    def __init__(self, config: dict[str, Any] | None) -> None:
        config = config or {}
        if "_class_name" in config:
            self.library, self._types = "diffusers", {str(config["_class_name"])}
        else:
            self.library, self._types = "transformers" * bool(config), set(_model_types(config))
        listed = (entries for types, entries in _NEVER_QUANTIZED.items() if self._is(types))
        self.never_quantized = " ".join(listed).split()

    def is_transposed(self, name: str) -> bool:
        """GPT-2's layers hold (inputs, outputs) as floats, but (outputs, inputs) when quantized."""
        return self._is(_GPT2_FAMILY) and bool(re.search(r"\.(c_\w+|q_attn)\.weight$", name))

    def stacked_name(self, name: str) -> str | None:
        """gpt-oss's experts are quantized as "<layer>.weight", of (experts, outputs, inputs). As
        floats they have this name, and the last two axes the other way round.
        """
        stacked = name.endswith((".experts.gate_up_proj.weight", ".experts.down_proj.weight"))
        return name.removesuffix(".weight") if stacked and self._is("gpt_oss") else None

    def obstacle(self, keeps_some: bool) -> str | None:
        """Why the library may not load it quantized, with or without layers kept by the user."""
        if self._is(_OWN_LINEAR_CLASS):
            return "its layers are not plain nn.Linear"
        if self._is(_REARRANGED):
            return "it splits, ties or renames the layers as it loads them"
        if keeps_some and self._is(_RENAMED):
            return "it renames the layers as it loads them, and so can miss those of --keep"
        return None

    def skipped(self, layers: Iterable[str], entries: Collection[str]) -> set[str]:
        """Those of `layers` that the library leaves as floats, given these modules to skip."""
        names, endings = {*entries}, tuple(entries)

        def by_diffusers(layer: str) -> bool:
            by_parent = any(parent.endswith(endings) for parent in _lineage(layer)[:-1])
            return by_parent or layer in names or layer.rpartition(".")[2] in names

        def by_transformers(layer: str) -> bool:
            return bool({f"^{layer}$", *_lineage(layer)} & names) or layer.endswith(endings)

        return set(filter(by_diffusers if self.library == "diffusers" else by_transformers, layers))

    def modules_to_skip(self, kept: Collection[str], quantized: Collection[str]) -> list[str]:
        """The list for a model whose layers are these. diffusers' may cover quantized ones too."""
        lines = "\n".join(quantized)

        @functools.cache
        def covers_none(entry: str) -> bool:
            candidates = [each for each in quantized if entry in each] if entry in lines else []
            return not self.skipped(candidates, [entry])

        # One entry for all of a block's experts, since the library tries each on every module.
        blocks = {layer: re.sub(r"(?<=\.experts)\.\d+\..*", "", layer) for layer in kept}
        entries = {block if covers_none(block) else layer for layer, block in blocks.items()}
        optional = {*self.never_quantized}
        if self.library == "transformers":
            optional |= {*_TIED_HEADS}
            for entry in entries:
                aliases = (re.sub(*rule, entry) for rule in _ALIASES.items())
                optional.add(next((a for a in aliases if a != entry and covers_none(a)), entry))
            entries = {each if covers_none(each) else f"^{each}$" for each in entries}
        return sorted(entries | {*filter(covers_none, optional)})

    def _is(self, types: str) -> bool:
        return not self._types.isdisjoint(types.split())


def _lineage(layer: str) -> list[str]:
    """["a", "a.b", "a.b.c"] for "a.b.c"."""
    return list(itertools.accumulate(layer.split("."), "{}.{}".format))


def _model_types(config: dict[str, Any], depth: int = 3) -> Iterator[str]:
    """Its own, and those of its parts, such as a decoder."""
    if "model_type" in config:
        yield str(config["model_type"])
    for part in config.values() if depth else ():
        yield from _model_types(part, depth - 1) if isinstance(part, dict) else ()
