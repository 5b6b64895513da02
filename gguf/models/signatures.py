"""The tensor names by which each family of models is known.

Within a kind, the first family whose names are all in the file is taken, so a variant stands before its base.
A name may also follow the kind's prefix, as it does in a checkpoint.
This only describes files. Whether one loads is for ComfyUI's own detection to say, which also reads shapes.
"""

Signatures = tuple[tuple[str, ...], ...]  # rows of (family, tensor name, ...)

DIFFUSION_PREFIX = r"(model\.diffusion_model|diffusion_model|model\.model|model|net)\."
_FLUX = "double_blocks.0.img_attn.proj.weight"
_ADALN_SINGLE = "adaln_single.emb.timestep_embedder.linear_1.bias"
_LUMINA = "cap_embedder.1.weight"
_UNET = "input_blocks.0.0.weight"
DIFFUSION: Signatures = (
    ("MiniMax Music 3", "cond_layer_logits", "latent_conditioners.0.weight"),
    ("SD3", "joint_blocks.0.context_block.attn.qkv.weight"),
    ("Stable Cascade", "clf.1.weight"),
    ("Trellis 2 or Pixal3D", "img2shape.t_embedder.mlp.0.weight"),
    ("Trellis 2 or Pixal3D", "shape2txt.t_embedder.mlp.0.weight"),
    ("Stable Audio", "transformer.rotary_pos_emb.inv_freq"),
    ("AuraFlow", "double_layers.0.attn.w1q.weight"),
    ("Hunyuan DiT", "mlp_t5.0.weight"),
    ("Hunyuan Video or Image", "txt_in.individual_token_refiner.blocks.0.norm1.weight"),
    ("Chroma", _FLUX, "distilled_guidance_layer.in_proj.weight"),
    ("Flux 3", "content_mode_blocks.image.0.attn_out.weight", "single_stream_modulations.txt.lin.weight"),
    ("Flux 2", _FLUX, "double_stream_modulation_img.lin.weight"),
    ("Flux 1", _FLUX, "img_in.weight"),
    ("Mochi", "t5_yproj.weight"),
    ("PixArt", _ADALN_SINGLE, "pos_embed.proj.bias"),
    ("MiniMax H3", "video_patch_proj.weight", "audio_patch_proj.weight"),
    ("LTX 2", _ADALN_SINGLE, "audio_adaln_single.linear.weight"),
    ("LTX-Video", _ADALN_SINGLE),
    ("ACE-Step", "genre_embedder.weight"),
    ("ACE-Step 1.5", "encoder.lyric_encoder.layers.0.input_layernorm.weight"),
    ("PixArt", "t_block.1.weight"),
    ("Cosmos", "blocks.block0.blocks.0.block.attn.to_q.0.weight"),
    ("PiD", "lq_proj.latent_proj.0.weight"),
    ("PixelDiT", "core.pixel_embedder.proj.weight"),
    ("Ming Image", _LUMINA, "__ming_image__"),
    ("Z-Image", _LUMINA, "cap_pad_token"),
    ("Fibo 2", "perceiver.latent_queries", "noise_refiner.0.attention.k_norm.weight"),
    ("Lumina 2", _LUMINA, "noise_refiner.0.attention.k_norm.weight"),
    ("CogVideoX", "blocks.0.norm1.linear.weight"),
    ("SeedVR2", "vid_in.proj.weight", "vid_out.proj.weight"),
    ("Wan", "head.modulation"),
    ("Hunyuan3D 2", "latent_in.weight"),
    ("Hunyuan3D 2.1", "t_embedder.mlp.2.weight", "blocks.0.attn1.k_norm.weight"),
    ("TripoSplat", "cam_out_layer.weight", "repo_layers.0.final_map.weight"),
    ("HiDream-O1", "t_embedder1.mlp.0.weight", "x_embedder.proj1.weight"),
    ("SenseNova U1.5", "fm_modules.vision_model_mot_gen.embeddings.patch_embedding.weight"),
    ("HiDream", "caption_projection.0.linear.weight"),
    ("Anima", "blocks.0.mlp.layer1.weight", "llm_adapter.blocks.0.cross_attn.q_proj.weight"),
    ("Cosmos Predict2", "blocks.0.mlp.layer1.weight"),
    ("Boogu-Image", "double_stream_layers.0.img_instruct_attn.processor.img_to_q.weight"),
    ("OmniGen2", "time_caption_embed.timestep_embedder.linear_1.bias"),
    ("Lens", "transformer_blocks.0.attn.norm_added_q.weight", "transformer_blocks.0.img_mlp.w1.weight"),
    ("Qwen-Image 2.1", "txt_in.text_norm.weight", "modulation.1.weight"),
    ("Qwen-Image or Mage-Flow", "txt_norm.weight"),
    ("Ideogram 4", "embed_image_indicator.weight"),
    ("Krea 2", "txtfusion.projector.weight"),
    ("Kandinsky 6", "visual_embeddings.in_layer.weight", "audio_embeddings.in_layer.weight"),
    ("Kandinsky 5", "visual_transformer_blocks.0.cross_attention.key_norm.weight"),
    ("Ernie Image", "layers.0.mlp.linear_fc2.weight"),
    ("JoyImage", "double_blocks.0.attn.img_attn_qkv.weight", "condition_embedder.time_embedder.linear_1.weight"),
    ("MOSS-Image", "shared_block_modulation.weight", "video_embedder.weight"),
    ("Pan 2", "context_type_embedding", "transformer_blocks.0.scale_shift_table_context"),
    ("YuE2", "vae2llm.weight", "llm2vae.weight", "latent_pos_embed.pe"),
    ("Stable Video Diffusion", _UNET, "input_blocks.1.0.time_stack.in_layers.0.weight"),
    ("SDXL", _UNET, "label_emb.0.0.weight", "input_blocks.7.1.transformer_blocks.1.attn1.to_q.weight"),
    ("SDXL or SD 2 unCLIP", _UNET, "label_emb.0.0.weight"),
    ("SD 1 or 2", _UNET),
    # With diffusers' names, which ComfyUI converts.
    ("AuraFlow", "joint_transformer_blocks.0.attn.add_k_proj.weight"),
    ("Z-Image", "noise_refiner.0.attention.norm_k.weight"),
    ("Flux 1", "x_embedder.weight", "single_transformer_blocks.0.proj_mlp.weight"),
    ("SD3", "pos_embed.proj.weight", "transformer_blocks.0.attn.add_q_proj.weight"),
    ("SDXL", "conv_in.weight", "add_embedding.linear_1.weight"),
    ("SD 1 or 2", "conv_in.weight", "time_embedding.linear_1.weight"),
)

# They repeat the first blocks of the model that they steer, and would pass for it.
CONTROLNET_PREFIX = r"control_model\."
CONTROLNET: Signatures = (
    ("SD or SDXL", "zero_convs.0.0.weight"),
    ("SD or SDXL", "controlnet_down_blocks.0.weight"),
    ("Flux, SD3 or Qwen-Image", "controlnet_blocks.0.weight"),
)

VAE_PREFIX = r"(first_stage_model|vae)\."
VAE: Signatures = (
    ("MiniMax H3", "decoder.transformer_blocks.0.scale1"),
    ("MiniMax H3 audio", "pre_block.attn.zero_k_bias"),
    ("MiniMax Music 3", "dec_in_proj.weight", "decoder.model.0.weight_g"),
    ("Trellis 2 shape", "shape_dec.blocks.1.16.to_subdiv.weight"),
    ("Trellis 2 texture", "txt_dec.blocks.3.4.conv2.weight"),
    ("LTX 2.5", "decoder.conv_in_x_t.weight"),
    ("Wan 2.2", "decoder.middle.0.residual.0.gamma", "decoder.upsamples.0.upsamples.0.residual.2.weight"),
    ("Wan 2.1 or Qwen-Image", "decoder.middle.0.residual.0.gamma"),
    ("SeedVR2", "decoder.up_blocks.2.upsamplers.0.upscale_conv.weight"),
    ("LTX", "decoder.up_blocks.0.res_blocks.0.conv1.conv.weight"),
    ("CogVideoX", "decoder.conv_in.conv.weight", "decoder.mid_block.resnets.0.norm1.norm_layer.weight"),
    ("Hunyuan Video 1.5", "decoder.conv_in.conv.weight", "decoder.norm_out.gamma"),
    ("Hunyuan Video", "decoder.conv_in.conv.weight"),
    ("Stable Video Diffusion", "decoder.mid.block_1.mix_factor"),
    ("Flux 2", "decoder.conv_in.weight", "bn.running_mean"),
    ("SD, Flux 1 or Hunyuan Image", "decoder.conv_in.weight"),
    ("Mage", "student.dconv_encoder.proj_out.weight"),
    ("Mochi", "decoder.blocks.2.blocks.3.stack.5.weight"),
    ("Mochi", "blocks.2.blocks.3.stack.5.weight"),
    ("Cosmos", "decoder.unpatcher3d.wavelets"),
    ("Stable Cascade", "vquantizer.codebook.weight"),
    ("Hunyuan3D", "geo_decoder.cross_attn_decoder.ln_1.bias"),
    ("TAESD", "taesd_decoder.1.weight"),
    ("TAEHV", "decoder.22.bias"),
    ("Stable Audio", "decoder.layers.1.layers.0.beta"),
    ("Stable Audio 3", "decoder.layers.3.transformers.0.pre_norm.alpha"),
    ("ACE-Step", "vocoder.backbone.channel_layers.0.0.bias"),
    ("MMAudio", "vocoder.activation_post.downsample.lowpass.filter"),
    ("LTX audio", "vocoder.resblocks.0.convs1.0.weight"),
    ("LTX audio", "vocoder.vocoder.resblocks.0.convs1.0.weight"),
)

# By their names in a file of their own; see `encoder_names`.
_T5 = "encoder.block.0.layer.0.SelfAttention.k.weight"
_GEMMA, _Q_NORM = "model.layers.0.post_feedforward_layernorm.weight", "model.layers.0.self_attn.q_norm.weight"
TEXT_ENCODER: Signatures = (
    ("UMT5", "enc.blk.0.attn_k.weight", "enc.blk.1.attn_rel_b.weight"),
    ("T5", "enc.blk.0.attn_k.weight"),
    ("UMT5", _T5, "encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight"),
    ("T5", _T5),
    ("CLIP-G", "text_model.encoder.layers.30.mlp.fc1.weight"),
    ("CLIP-H", "text_model.encoder.layers.22.mlp.fc1.weight"),
    ("CLIP-L", "text_model.encoder.layers.0.mlp.fc1.weight"),
    ("OpenCLIP", "transformer.resblocks.0.ln_1.weight"),
    ("Jina CLIP 2", "model.encoder.layers.0.mixer.Wqkv.weight"),
    ("T5Gemma", "model.encoder.layers.0.pre_self_attn_layernorm.weight"),
    ("GPT-OSS", "layers.0.self_attn.sinks"),
    ("Ming Image", "thinker.layers.1.mlp.image_gate.proj.weight"),
    ("MiniMax Music 3", "model.audio_decoder.projection.weight"),
    ("YuE2", "yue2_tokenizer_json"),
    ("Gemma 4", _GEMMA, "model.layers.0.layer_scalar"),
    ("Gemma 3", _GEMMA, _Q_NORM),
    ("Gemma 2", _GEMMA),
    ("Qwen3.5", "model.language_model.layers.0.linear_attn.A_log"),
    ("Qwen3-VL", "model.visual.deepstack_merger_list.0.norm.weight"),
    ("Qwen3-VL", "visual.deepstack_merger_list.0.norm.weight"),
    ("Qwen3", _Q_NORM),
    ("Qwen2 or Qwen2.5-VL", "model.layers.0.self_attn.k_proj.bias"),
    ("Llama or Mistral", "model.layers.0.post_attention_layernorm.weight"),
    ("LTX 2 projection", "text_embedding_projection.weight"),
    ("LTX 2 projection", "text_embedding_projection.aggregate_embed.weight"),
    ("LTX 2 projection", "text_embedding_projection.video_aggregate_embed.weight"),
)

# Decoders with llama.cpp's names. "" is a family that the names do not tell.
LANGUAGE_MODEL: Signatures = (
    ("Qwen3.5", "blk.0.ssm_alpha.weight", "blk.0.attn_gate.weight"),
    ("GPT-OSS", "blk.0.attn_sinks.weight"),
    ("Gemma 4", "blk.0.post_ffw_norm.weight", "blk.0.layer_output_scale.weight"),
    ("Gemma 3", "blk.0.post_ffw_norm.weight", "blk.0.attn_q_norm.weight"),
    ("Gemma 2", "blk.0.post_ffw_norm.weight"),
    ("Qwen3 or Qwen3-VL", "blk.0.attn_q_norm.weight"),
    ("Qwen2 or Qwen2.5-VL", "blk.0.attn_k.bias", "blk.0.ffn_gate.weight"),
    ("Llama or Mistral", "blk.0.attn_k.weight", "blk.0.ffn_gate.weight"),
    ("", "blk.0.attn_norm.weight"),
    ("", "token_embd.weight"),
)

VISION_SIDECAR: Signatures = (
    ("Qwen2.5-VL", "v.patch_embd.weight.1", "v.blk.0.ffn_gate.weight"),
    ("Qwen3-VL or Qwen3.5", "v.patch_embd.weight.1", "v.blk.0.attn_qkv.weight"),
    ("Gemma 3", "mm.soft_emb_norm.weight"),
    ("Gemma 4", "mm.input_projection.weight"),
    ("", "v.patch_embd.weight"),
)

# An adapter's names follow the model that it changes, so these are parts of names, each name ending in a newline.
ADAPTERS = {
    "DoRA": ("dora_scale", "lora_magnitude_vector"),
    "LoHa": (".hada_",),
    "LoKr": (".lokr_",),
    "OFT": (".oft_blocks",),
    "LoRA": ("lora_up", "lora_down", "lora_A", "lora_B", "lora.up", "lora.down", ".lora_a", ".lora_b"),
    "diff": (".diff\n", ".diff_b\n"),
}
